#include "provider/memory/pin_budget.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <string>

#include "provider/common/notice.h"
#include "provider/common/process.h"

namespace xrcm::ofi {

PinBudget& PinBudget::Get() { return InstanceForProcess<PinBudget>(); }

// The last eighth is for the application's own registrations, and for a QP that is being replaced.
size_t PinBudget::ceiling() const { return limit_ / 8 * 7; }

size_t PinBudget::spare() const {
  const size_t essential = claimed(Use::kEndpoint) + claimed(Use::kSendQueues);
  return std::max(ceiling(), essential) - essential;
}

// Four pieces fit, so that a rank can send and receive with two in flight each way. A power of two
// seldom changes as connections are added, so a buffer that is sent again meets its cached pieces.
size_t PinBudget::largest_piece(size_t rails) const {
  constexpr size_t kSmallestPiece = 64 << 10;
  return limit_ == kNoLimit ? kNoLimit
                            : std::bit_floor(std::max(spare() / 4 / rails, kSmallestPiece));
}

// What cannot be evicted, and may stay for long, gets only a part of the budget.
size_t PinBudget::ShareOf(Use use) const {
  switch (use) {
    case Use::kMoreReceiveBuffers:  // These stay until the endpoint closes.
      return limit_ / 16;
    case Use::kMoreBounceBuffers:
      return limit_ / 4;
    case Use::kExposed:
      return spare() / 2;
    case Use::kUnmatchedMessages:
      return spare() / 4;
    default:
      return spare();
  }
}

size_t PinBudget::BytesOverCeiling(size_t wanted) const {
  for (const Use use : {Use::kEndpoint, Use::kSendQueues, Use::kMoreReceiveBuffers,
                        Use::kMoreBounceBuffers, Use::kExposed, Use::kMessages}) {
    wanted += claimed(use);
  }
  return wanted - std::min(wanted, ceiling());
}

void PinBudget::AddCache(Cache& cache) {
  const std::lock_guard lock(mutex_);
  caches_.push_back(&cache);
}

void PinBudget::RemoveCache(Cache& cache) {
  const std::lock_guard lock(mutex_);
  std::erase(caches_, &cache);
}

PinBudget::Claim PinBudget::TryClaim(Use use, size_t bytes) {
  std::atomic<size_t>& counter = claimed_[static_cast<size_t>(use)];
  if (limit_ == kNoLimit) return {counter, bytes};

  const std::lock_guard lock(mutex_);
  if (use == Use::kEndpoint || use == Use::kSendQueues) {
    EvictIdle(BytesOverCeiling(bytes));
    return {counter, bytes};
  }
  // What messages have claimed may be in a cache, so only their new claim must fit in the share.
  if (bytes + (use == Use::kMessages ? 0 : counter.load()) > ShareOf(use)) return {};
  if (use != Use::kUnmatchedMessages) {
    const size_t evicted = EvictIdle(BytesOverCeiling(bytes));
    if (use == Use::kMessages) NoteSlowdown(evicted);
    if (BytesOverCeiling(bytes) != 0) return {};
  }
  return {counter, bytes};
}

// The caches take turns at being first, so that no endpoint's always pays.
size_t PinBudget::EvictIdle(size_t bytes) {
  size_t freed = 0;
  for (size_t asked = 0; asked < caches_.size() && freed < bytes; ++asked) {
    freed += caches_.front()->EvictIdle(bytes - freed);
    std::ranges::rotate(caches_, caches_.begin() + 1);
  }
  return freed;
}

bool PinBudget::EvictAllIdle() {
  const std::lock_guard lock(mutex_);
  return EvictIdle(SIZE_MAX) != 0;
}

Region PinBudget::RegisterClaimed(MemoryDevice& device, PageRange range, Access access,
                                  uint64_t remote_offset) {
  Region region = device.ExposeMemory(range, access, remote_offset);
  if (region || errno != ENOMEM) return region;
  if (EvictAllIdle()) return device.ExposeMemory(range, access, remote_offset);
  errno = ENOMEM;
  return nullptr;
}

void PinBudget::NoteSlowdown(size_t bytes) {
  if ((slowed_bytes_ += bytes) <= limit_ || warned_.exchange(true)) return;
  // Lines are limited by their code. No failure has this one, so the advice hides none.
  TellUser(
      {FI_ENOBUFS, "large messages are slower than they could be, because a process may pin only " +
                       std::to_string(limit_ >> 10) +
                       " KiB; raise `ulimit -l` for the ranks, best to unlimited"});
}

}  // namespace xrcm::ofi
