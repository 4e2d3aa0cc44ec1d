#include "client/lib/host/timers.h"

namespace xrcm::client {

void Timers::After(Milliseconds pause, std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.emplace(Clock::now() + pause, std::move(job));
  source_.SetDeadline(jobs_.begin()->first);
}

void Timers::RunFirstJob() {
  std::unique_lock lock(mutex_);
  if (const auto first = jobs_.begin(); first != jobs_.end() && first->first <= Clock::now()) {
    lock.unlock();
    first->second();
    lock.lock();
    jobs_.erase(first);
  }
  source_.SetDeadline(jobs_.empty() ? kNever : jobs_.begin()->first);
}

}  // namespace xrcm::client
