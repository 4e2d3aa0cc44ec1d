// The daemon's one event loop: descriptors, posted tasks and timers. Any thread may Post;
// everything else is for the loop thread only.
#ifndef DAEMON_SYSTEM_LOOP_H_
#define DAEMON_SYSTEM_LOOP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fd.h"
#include "daemon/core/timer_queue.h"

namespace xrcm::daemon {

class Loop {
 public:
  using Task = std::function<void()>;

  // Calls its task while a descriptor is readable. Destroy it before closing the descriptor.
  class Watch {
   public:
    Watch(Loop& loop, int fd, Task readable);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Loop& loop_;
    int fd_;
    uint64_t id_;
  };

  Loop();

  // Tasks run in the order of their posting.
  void Post(Task task);

  TimerId RunAfter(Time delay, Task task);
  // Does nothing if the timer has already fired.
  void CancelTimer(TimerId timer) { timers_.Cancel(timer); }

  // Sleeps until there is work, a timer is due, or `at_most` has passed. Returns whether a task or
  // a descriptor ended the sleep.
  bool Wait(std::optional<Time> at_most);
  // Runs the ready descriptors' tasks, then the posted tasks, then the due timers. It polls the
  // descriptors after it has taken the posted tasks. So if a request was sent after some process
  // died, the daemon learns of the death first.
  void Dispatch();

 private:
  Fd epoll_;
  Fd wake_;
  uint64_t last_watch_ = 0;
  std::map<uint64_t, Task> watches_;
  TimerQueue timers_;

  std::mutex mutex_;
  std::vector<Task> inbox_;
  bool sleeping_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_LOOP_H_
