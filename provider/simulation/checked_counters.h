// An endpoint's counters in a simulation, which keep what a daemon would be shown.

#ifndef PROVIDER_SIMULATION_CHECKED_COUNTERS_H_
#define PROVIDER_SIMULATION_CHECKED_COUNTERS_H_

#include <stdexcept>

#include "provider/protocol/messenger.h"

namespace xrcm::ofi::simulation {

class CheckedCounters final : public Counters {
 public:
  void SetOldestWait(const xrcm_wait* wait) override { shows_wait_ = wait != nullptr; }

  // For when every operation has ended. Whichever way it ended, no survey may find it.
  void CheckNothingWaits(Messenger& messenger) const {
    messenger.SurveyWaits({});
    if (shows_wait_) throw std::runtime_error("an operation that has ended still shows as waiting");
  }

 private:
  bool shows_wait_ = false;
};

}  // namespace xrcm::ofi::simulation

#endif  // PROVIDER_SIMULATION_CHECKED_COUNTERS_H_
