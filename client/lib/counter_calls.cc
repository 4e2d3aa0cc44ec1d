// The C functions of <xrcm/counters.h>.
#include <atomic>

#include "base/try.h"
#include "client/lib/boundary.h"
#include "client/lib/counters.h"
#include "client/lib/domain.h"

using xrcm::client::Counters;

int xrcm_create_counters(xrcm_counters** counters) {
  const auto body = [&]() -> xrcm::Status {
    XRCM_ASSIGN_OR_RETURN(*counters, Counters::Create());
    return {};
  };
  return xrcm::client::Enter(__func__, body, counters);
}

void xrcm_destroy_counters(xrcm_counters* counters) {
  if (counters != nullptr) Counters::Destroy(counters);
}

int xrcm_share_counters(xrcm_domain* domain, xrcm_counters* counters) {
  if (counters != nullptr && Counters::Of(counters)->inherited()) {
    return xrcm::client::RefuseCall(__func__, /*inherited=*/true);
  }
  const auto body = [&] {
    return static_cast<xrcm::client::Domain*>(domain)->ShareCounters(Counters::Of(counters));
  };
  return xrcm::client::Enter(__func__, body, domain, counters);
}

xrcm_traffic* xrcm_traffic_with(xrcm_counters* counters, const char* node) {
  if (counters == nullptr) return nullptr;
  return &Counters::Of(counters)->FindOrAddNode(node != nullptr ? node : "");
}

// The current wait is never written, so a process that is stopped in here still shows a whole one.
void xrcm_set_wait(xrcm_counters* counters, const xrcm_wait* wait) {
  if (counters == nullptr || Counters::Of(counters)->inherited()) return;
  const uint64_t next = counters->wait_serial + 1;
  // A reader that sees any of the new bytes must also see the serial from the last call.
  std::atomic_ref(counters->wait_serial).fetch_add(0, std::memory_order_acq_rel);
  counters->waits[next % 2] = wait != nullptr ? *wait : xrcm_wait{};
  std::atomic_ref(counters->wait_serial).store(next, std::memory_order_release);
}
