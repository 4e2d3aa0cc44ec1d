#include "provider/protocol/unexpected_budget.h"

#include <malloc.h>

#include <utility>

namespace xrcm::ofi {

void UnexpectedBudget::OnFlood(Peer& source) {
  flooded_ |= used_ >= kFloodBytes;
  // The other half is for what is already on its way when a sender hears of this.
  if (used_ > budget_ / 2 && !source.we_throttle_it) {
    throttled_.push_back(&source);
    source.we_throttle_it = true;
  } else if (source.was_sent_throttle) {
    return;
  }
  // The first one goes early and says "go on", so that the real one need not wait for a connect.
  source.was_sent_throttle = true;
  control_.SendThrottle(source);
}

void UnexpectedBudget::ReleasePeers() {
  for (Peer* const peer : std::exchange(throttled_, {})) {
    peer->we_throttle_it = false;
    control_.SendThrottle(*peer);
  }
}

// free() gives back only the end of a heap, and one live block there keeps all the rest.
void UnexpectedBudget::TrimHeap() {
  flooded_ = false;
  malloc_trim(0);
}

}  // namespace xrcm::ofi
