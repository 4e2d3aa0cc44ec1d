#include "client/lib/endpoint/ring_size.h"

#include <atomic>
#include <bit>
#include <optional>

#include "base/memlock.h"
#include "client/lib/host/fork.h"

namespace xrcm::client {
namespace {

constexpr size_t kDoorbellPageBytes = 4096;

constinit std::atomic<size_t> g_ring_bytes = 0;
// Linux charges a child for none of its parent's rings.
const bool g_ring_bytes_are_reset [[maybe_unused]] = ResetInChildren([] { g_ring_bytes = 0; });

}  // namespace

RingSize::RingSize(const Choices& choices, size_t entry_bytes)
    : full_(choices.full), least_(choices.least), entry_bytes_(entry_bytes) {
  const size_t with_full = Set(choices.full);
  const std::optional<size_t> limit = LockedMemoryLimit();
  crowded_ = limit && with_full > *limit / 4;
  if (limit && crowded_ && Set(choices.reduced) > *limit / 2) Set(choices.least);
}

RingSize& RingSize::operator=(RingSize&& other) noexcept {
  Set(0);
  entries_ = std::exchange(other.entries_, 0);
  full_ = other.full_;
  least_ = other.least_;
  entry_bytes_ = other.entry_bytes_;
  crowded_ = other.crowded_;
  return *this;
}

RingSize::~RingSize() { Set(0); }

// An estimate: providers add an entry, and round a ring up to a power of two.
size_t RingSize::BytesOf(uint32_t entries) const {
  if (entries == 0) return 0;
  return std::bit_ceil((size_t{entries} + 1) * entry_bytes_) + kDoorbellPageBytes;
}

bool RingSize::ShrinkToLeast() {
  if (entries_ == least_ || !LockedMemoryLimit()) return false;
  Set(least_);
  return true;
}

size_t RingSize::Set(uint32_t entries) {
  // Unsigned arithmetic wraps, so this subtracts too.
  return g_ring_bytes += BytesOf(entries) - BytesOf(std::exchange(entries_, entries));
}

}  // namespace xrcm::client
