#include "provider/api/wake_up_policy.h"

#include <utility>

namespace xrcm::ofi {

ProgressThread::NextStep WakeUpPolicy::ArmUnlessPaused(WakeOn work) {
  constexpr std::chrono::milliseconds kPauseWhilePolled(2);
  const bool polled = std::exchange(polled_, false);
  bool armed = true;
  rails_.ForEach([&](const Rail& rail) { armed &= rail.armed_for() >= work; });
  if (!armed && (polled || paused_until_)) {
    const auto now = std::chrono::steady_clock::now();
    if (!paused_until_) paused_until_ = now + kPauseWhilePolled;
    // The thread's timer counts whole milliseconds, and the pause should end early rather than
    // late.
    const auto left = std::chrono::floor<ProgressThread::NextStep>(*paused_until_ - now);
    if (left > ProgressThread::kAtOnce) return left;
  }
  ArmNow(work);
  return ProgressThread::kOnEvent;
}

void WakeUpPolicy::ArmNow(WakeOn work) {
  polled_ = false;
  paused_until_.reset();
  rails_.ForEach([work](Rail& rail) {
    if (rail.armed_for() < work) rail.ArmWakeUp(work);
  });
}

}  // namespace xrcm::ofi
