// The daemon's one event loop: descriptors, posted tasks and timers. Any thread may Post;
// everything else is for the loop thread only.
//
// While the loop thread sleeps, a thread that calls RunOrPost takes its place for one turn. That
// *stand-in* saves a thread switch. Only one thread has the turn at a time, and all that the daemon
// marks "loop thread only" belongs to whichever has it.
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
  // As Post, but a sleeping loop is woken only after 2 ms, so that more tasks can share its turn.
  void PostSoon(Task task);
  // As Post, but the task may run before this returns. The caller must hold no lock.
  void RunOrPost(Task task);
  // Runs a stand-in's task, with all that the loop's owner does in a turn. It gives the time at
  // which the owner needs the next turn, as SinceBoot() does.
  using StandInTurn = std::function<std::optional<Time>(const Task&)>;
  // Until this is called, RunOrPost only posts.
  void AllowStandIns(StandInTurn turn);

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
  bool HasReadyDescriptor();

  Fd epoll_;
  Fd wake_;
  Fd wake_soon_;
  uint64_t last_watch_ = 0;
  std::map<uint64_t, Task> watches_;
  TimerQueue timers_;
  StandInTurn stand_in_turn_;
  // Guards all of the above. The loop thread lets go of it only while it sleeps.
  std::mutex turn_;
  std::unique_lock<std::mutex> loop_has_turn_{turn_, std::defer_lock};
  Time wake_at_{};

  std::mutex mutex_;
  std::vector<Task> inbox_;
  bool sleeping_ = false;  // And nobody has woken it, or stands in for it.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_LOOP_H_
