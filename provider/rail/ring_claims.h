// Counts the rings of an XRC rail's queues in the process's PinBudget. The driver pins them and
// reports no sizes, so these are libmlx5's, which are the largest. The rail owns this, and uses it
// under the domain's lock.

#ifndef PROVIDER_RAIL_RING_CLAIMS_H_
#define PROVIDER_RAIL_RING_CLAIMS_H_

#include <cstdint>
#include <string>
#include <unordered_map>

#include "provider/memory/pin_budget.h"

namespace xrcm::ofi {

// Make each claim before its queue is created, so that the caches have made room by then.
class RingClaims {
 public:
  void ClaimCqAndSrq(uint32_t cq_entries, uint32_t srq_depth);
  // For the send QP to that node, which libxrcm creates on a thread of its own. It has the first of
  // these depths until the send queues take a quarter of the limit, and then the second.
  void ClaimSendQueue(const std::string& node, uint32_t depth, uint32_t reduced_depth);

 private:
  PinBudget::Claim cq_and_srq_;
  std::unordered_map<std::string, PinBudget::Claim> send_queues_;  // By node.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_RING_CLAIMS_H_
