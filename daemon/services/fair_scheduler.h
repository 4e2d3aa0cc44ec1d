// Runs each user's tasks on the loop, in order. A turn of the loop gives every user a short slice
// of time, so a backlog delays only the user who made it, and never the timers or the watchdog. The
// local server owns it. Any thread.
#ifndef DAEMON_SERVICES_FAIR_SCHEDULER_H_
#define DAEMON_SERVICES_FAIR_SCHEDULER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>

#include "daemon/system/loop.h"

namespace xrcm::daemon {

class FairScheduler {
 public:
  explicit FairScheduler(Loop& loop) : loop_(loop) {}

  void Post(uint32_t uid, Loop::Task task);

 private:
  void RunOneTurn();
  // Returns an empty function if the user has no task.
  Loop::Task TakeNextTask(uint32_t uid);

  Loop& loop_;
  std::mutex mutex_;
  std::map<uint32_t, std::deque<Loop::Task>> backlogs_;
  bool posted_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_FAIR_SCHEDULER_H_
