// A context's one thread. It retries the send queues that wait for a receive or an answer, whatever
// the program does meanwhile, and it holds ContextRecord::life. Any thread may call this.

#ifndef SIM_SOFTHCA_LIB_RETRIER_H_
#define SIM_SOFTHCA_LIB_RETRIER_H_

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "sim/softhca/common/wire.h"

namespace softhca {

class SendQueue;

class Retrier {
 public:
  // The thread leaves a queue to the program's own polls for at least this long.
  static constexpr auto kShortestSleep = std::chrono::milliseconds(1);

  explicit Retrier(pthread_mutex_t& life) : life_(life) {}

  // Starts the thread unless it runs. A context without queues needs none. Gives 0 or an errno.
  int Start();
  void Stop();

  // The thread comes to the queue after `sleep`. The caller must not hold the queue's lock.
  [[gnu::noinline]] void Watch(SendQueue* queue, Clock::duration sleep);
  void Forget(SendQueue* queue);

  // Lends the caller's time, which is quicker than waiting for the thread to wake.
  void Poll() {
    if (watching_.load(std::memory_order_relaxed)) PollWatched();
  }

 private:
  void Run();
  [[gnu::noinline]] void PollWatched();
  // Gives the time of the next retry that is due.
  Clock::time_point RetryAll(Clock::time_point now);

  pthread_mutex_t& life_;
  std::atomic<bool> watching_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<pthread_t> thread_;
  bool running_ = false;
  std::vector<SendQueue*> queues_;
  Clock::time_point wake_at_ = Clock::time_point::max();
  Clock::time_point next_poll_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_RETRIER_H_
