// The thread that makes progress for endpoints while the application is busy elsewhere. Others
// depend on that when an endpoint's receive buffers run low, which would stall its senders' traffic
// to the whole node, when sends wait in a backlog, when one may have to be sent again, and when a
// peer waits for an answer. So do FI_PROGRESS_AUTO and the threads that sleep on a queue or a
// counter. While every endpoint is idle, the thread sleeps with no timer.
//
// A process has one. It runs from the first Add to the last Remove. Any thread may call it.

#ifndef PROVIDER_API_PROGRESS_THREAD_H_
#define PROVIDER_API_PROGRESS_THREAD_H_

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "base/fd.h"
#include "provider/common/failure.h"
#include "provider/common/list.h"

namespace xrcm::ofi {

class ProgressThread {
 public:
  // How long after a step its task wants the next. An event always brings one, except after kNever.
  using NextStep = std::chrono::milliseconds;
  static constexpr NextStep kAtOnce{0};
  static constexpr NextStep kSoon{1};
  static constexpr NextStep kOnEvent = NextStep::max();
  static constexpr NextStep kNever = NextStep::min();

  class Task {
   public:
    // Called on the thread, with no lock held.
    virtual NextStep Step() = 0;

   protected:
    ~Task() = default;

   private:
    friend class ProgressThread;

    std::atomic<bool> woken_ = false;
    // The rest is under the thread's mutex.
    std::vector<int> event_fds_;
    bool leaving_ = false;
    std::chrono::steady_clock::time_point due_ = std::chrono::steady_clock::time_point::max();
    Link<Task> link_;
  };

  static ProgressThread& Get();

  // Call these two without any lock that a step takes.

  // The task gets a step whenever one of `event_fds` is readable.
  Failure Add(Task& task, std::vector<int> event_fds);
  // When it returns, no step of the task is running or will run.
  void Remove(Task& task);

  // Asks for a step soon. It takes no lock. The task must have been added, and not yet removed.
  void Wake(Task& task);
  // The task's descriptors bring no more steps. Its own step may call this.
  void IgnoreEvents(const Task& task);

 private:
  using Clock = std::chrono::steady_clock;

  Failure Start();
  void Stop();
  void Run();
  // Runs the steps that are due, and gives the time of the next.
  Clock::time_point RunDueSteps(std::unique_lock<std::mutex>& lock);

  std::mutex lifecycle_mutex_;  // Held through Add and Remove, which may start or join the thread.
  pthread_t thread_ = {};
  Fd epoll_;
  Fd wake_;

  std::mutex mutex_;
  std::condition_variable step_ended_;
  List<Task, &Task::link_> tasks_;
  Task* stepping_ = nullptr;
  bool stopping_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_PROGRESS_THREAD_H_
