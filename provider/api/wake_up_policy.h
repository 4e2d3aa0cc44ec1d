// Decides when an endpoint's rails are armed to wake the progress thread. The Engine owns it, and
// uses it under the domain's lock.
//
// An application that polls does the work itself, and a wake-up for each packet would cost it an
// interrupt and a fight for the lock. So after a wake-up that finds it polling, the rails stay
// unarmed for a short pause. That pause is also the longest that a packet waits if the application
// has just stopped.

#ifndef PROVIDER_API_WAKE_UP_POLICY_H_
#define PROVIDER_API_WAKE_UP_POLICY_H_

#include <chrono>
#include <optional>

#include "provider/api/progress_thread.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

class WakeUpPolicy {
 public:
  explicit WakeUpPolicy(const Rails& rails) : rails_(rails) {}

  void NoteApplicationPoll() { polled_ = true; }

  // Poll the rails after either of these, for what came before.

  // For a step of the progress thread. It gives the time until it must be called again.
  ProgressThread::NextStep ArmUnlessPaused(WakeOn work);
  // For when the application says that it stops polling.
  void ArmNow(WakeOn work);

 private:
  const Rails& rails_;
  bool polled_ = false;  // Since the last step.
  std::optional<std::chrono::steady_clock::time_point> paused_until_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_WAKE_UP_POLICY_H_
