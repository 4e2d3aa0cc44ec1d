#include "daemon/services/fair_scheduler.h"

#include <utility>
#include <vector>

#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

// Enough for hundreds of ordinary calls, which then share one commit.
constexpr Time kSlice = std::chrono::milliseconds(5);

}  // namespace

void FairScheduler::Post(uint32_t uid, Loop::Task task) {
  std::unique_lock lock(mutex_);
  backlogs_[uid].push_back(std::move(task));
  if (std::exchange(posted_, true)) return;
  lock.unlock();
  loop_.RunOrPost([this] { RunOneTurn(); });
}

void FairScheduler::RunOneTurn() {
  std::unique_lock lock(mutex_);
  std::vector<uint32_t> users;
  users.reserve(backlogs_.size());
  for (const auto& [uid, backlog] : backlogs_) users.push_back(uid);
  lock.unlock();

  for (const uint32_t uid : users) {
    const Time end = SinceBoot() + kSlice;
    while (const Loop::Task task = TakeNextTask(uid)) {
      task();
      if (SinceBoot() >= end) break;
    }
  }

  lock.lock();
  posted_ = !backlogs_.empty();
  if (posted_) loop_.Post([this] { RunOneTurn(); });
}

Loop::Task FairScheduler::TakeNextTask(uint32_t uid) {
  const std::lock_guard lock(mutex_);
  const auto backlog = backlogs_.find(uid);
  if (backlog == backlogs_.end()) return {};
  Loop::Task task = std::move(backlog->second.front());
  backlog->second.pop_front();
  if (backlog->second.empty()) backlogs_.erase(backlog);
  return task;
}

}  // namespace xrcm::daemon
