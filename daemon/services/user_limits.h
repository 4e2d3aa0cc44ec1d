// Two classes that keep one user's calls from taking all of the daemon's time or memory. The local
// server owns them. Any thread.
#ifndef DAEMON_SERVICES_USER_LIMITS_H_
#define DAEMON_SERVICES_USER_LIMITS_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "daemon/system/loop.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// Runs each user's tasks on the loop, in order. A turn of the loop gives every user a short slice,
// so a backlog delays only the user who made it, and never the timers or the watchdog.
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

// Counts, for each user, the memory of requests that are yet to be handled and of replies that are
// yet to be read. That memory is the daemon's, so the user's cgroup does not limit it.
class BufferQuota {
 public:
  // The bytes count for as long as any copy of this lives.
  using Charge = std::shared_ptr<void>;

  void SetBytesPerUser(uint32_t limit) { limit_ = limit; }

  // Fails only once the limit has been reached, so even a low limit lets any single message
  // through.
  Status CheckRoom(uint32_t uid);
  Charge Add(uint32_t uid, size_t bytes);

 private:
  std::atomic<uint32_t> limit_ = 0;
  std::mutex mutex_;
  std::map<uint32_t, size_t> bytes_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_USER_LIMITS_H_
