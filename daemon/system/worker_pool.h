// Threads for calls that block. Any thread may Submit. Groups take turns, so one domain's ten
// thousand jobs do not stand between another domain and its next one.
#ifndef DAEMON_SYSTEM_WORKER_POOL_H_
#define DAEMON_SYSTEM_WORKER_POOL_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace xrcm::daemon {

class WorkerPool {
 public:
  // Threads start as they are needed.
  explicit WorkerPool(size_t max_threads) : max_threads_(max_threads) {}
  // Finishes all work first.
  ~WorkerPool();

  void Submit(uint64_t group, std::function<void()> work);

 private:
  void Serve();

  const size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable more_;
  std::map<uint64_t, std::deque<std::function<void()>>> queues_;
  uint64_t last_group_ = 0;
  size_t unfinished_ = 0;
  bool had_backlog_ = false;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_WORKER_POOL_H_
