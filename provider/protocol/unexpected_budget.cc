#include "provider/protocol/unexpected_budget.h"

#include <malloc.h>

#include <utility>

namespace xrcm::ofi {

void UnexpectedBudget::Throttle(Peer& source) {
  if (source.we_throttle_it) return;
  throttled_.push_back(&source);
  source.we_throttle_it = true;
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
