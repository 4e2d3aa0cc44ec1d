#include "provider/rail/ring_claims.h"

#include <algorithm>
#include <bit>

#include "provider/rail/rail.h"

namespace xrcm::ofi {
namespace {

constexpr size_t kCqEntryBytes = 64;
constexpr size_t kSrqEntryBytes = 32;
constexpr size_t kSendEntryBytes = 256 + kMaxInlineSize;

// A ring has one spare entry and is rounded up to a power of two. Its doorbell record takes a page.
size_t RingBytes(size_t entries, size_t entry_bytes) {
  const size_t page = PageRange::PageSize();
  return std::max(std::bit_ceil((entries + 1) * entry_bytes), page) + page;
}

}  // namespace

void RingClaims::ClaimCqAndSrq(uint32_t cq_entries, uint32_t srq_depth) {
  cq_and_srq_ = PinBudget::Get().TryClaim(
      PinBudget::Use::kEndpoint,
      RingBytes(cq_entries, kCqEntryBytes) + RingBytes(srq_depth, kSrqEntryBytes));
}

void RingClaims::ClaimSendQueue(const std::string& node, uint32_t depth, uint32_t reduced_depth) {
  PinBudget::Claim& claim = send_queues_[node];
  if (claim) return;
  PinBudget& budget = PinBudget::Get();
  size_t bytes = RingBytes(depth, kSendEntryBytes);
  if (budget.claimed(PinBudget::Use::kSendQueues) + bytes > budget.limit() / 4) {
    bytes = RingBytes(reduced_depth, kSendEntryBytes);
  }
  claim = budget.TryClaim(PinBudget::Use::kSendQueues, bytes);
}

}  // namespace xrcm::ofi
