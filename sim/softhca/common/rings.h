// Receive queues and completion rings in the arena. Any thread of any process may use them.
//
// A sender claims a posted slot, fills it, and publishes one word on the completion ring. Each step
// is one compare-and-swap that others can finish or pass, so a process that is stopped or killed
// between two instructions holds up nobody.

#ifndef SIM_SOFTHCA_COMMON_RINGS_H_
#define SIM_SOFTHCA_COMMON_RINGS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "sim/softhca/common/layout.h"

namespace softhca {

// Takes a cache line from the other core in one step, where a read and then a write would need two.
inline void PrefetchForWrite(const void* address) {
#ifdef __x86_64__
  // The builtin gives this instruction only with -mprfchw.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

struct alignas(8) Claim {
  enum State : uint8_t { kFree, kPosted, kClaimed, kFilled, kAbandoned };

  bool After(Claim other) const { return ((other.position - position) & 0x8000000) != 0; }

  uint32_t state : 4;
  uint32_t position : 28;  // In the order of posting.
  uint32_t context;        // The claimant's serial.
};

// One receive request, and then its completion.
struct alignas(128) Slot {
  enum Flags : uint8_t { kImmediate = 1, kWrite = 2, kPayloadInRing = 4 };

  void Prefetch() const {
    PrefetchForWrite(this);
    PrefetchForWrite(&payload[sizeof(payload) - 1]);
  }

  std::atomic<Claim> claim;
  uint32_t capacity;
  uint32_t usable;  // The bytes before the first segment with a bad key.
  uint32_t length;
  uint32_t immediate;
  uint32_t qpn;
  uint16_t slid;
  uint8_t status;
  uint8_t flags;
  char payload[96];
};
static_assert(sizeof(Slot) == 128);

// The header is followed by the slots, the order of posting, scatter lists and spill buffers.
struct QueueShape {
  uint32_t slots;  // A power of two.
  uint32_t sges;
  uint32_t spill;  // Bytes for each slot, for payloads too long for the slot itself.

  size_t Bytes() const;
};

struct alignas(128) QueueHeader {
  std::atomic<bool> alive;
  QueueShape shape;
  Page owner;
  uint32_t pd;
  uint32_t xrcd;  // With `sink`, for an XRC SRQ only.
  Sink sink;
  std::atomic<uint32_t> limit;
  alignas(128) std::atomic<uint64_t> claimed;
  alignas(128) std::atomic<uint64_t> posted;
};

inline size_t QueueShape::Bytes() const {
  return sizeof(QueueHeader) +
         size_t{slots} * (sizeof(Slot) + sizeof(uint64_t) + sges * sizeof(ibv_sge) + spill);
}

// A view of a receive queue. It stays safe to use after the queue is destroyed, provided that
// `alive` was seen after it was made.
class SharedQueue {
 public:
  struct Claimed {
    uint32_t index;
    Claim claim;
  };

  SharedQueue() = default;
  explicit SharedQueue(QueueHeader* header) : header_(header), shape_(header->shape) {}

  QueueHeader& header() const { return *header_; }
  const QueueShape& shape() const { return shape_; }
  Slot& slot(uint32_t index) const { return reinterpret_cast<Slot*>(header_ + 1)[index]; }
  ibv_sge* sges(uint32_t index) const {
    return reinterpret_cast<ibv_sge*>(order() + shape_.slots) + size_t{index} * shape_.sges;
  }

  // Where a payload of this length rides; null if it must go straight to the receiver's buffer.
  char* Payload(uint32_t index, uint32_t length) const {
    if (length <= sizeof(Slot::payload)) return slot(index).payload;
    if (length > shape_.spill) return nullptr;
    return reinterpret_cast<char*>(sges(shape_.slots)) + size_t{index} * shape_.spill;
  }

  // For the owner, one thread at a time.
  void Post(uint32_t index) const {
    const uint64_t position = header_->posted.load(std::memory_order_relaxed);
    slot(index).claim.store(Posted(position), std::memory_order_release);
    header_->posted.store(position + 1, std::memory_order_relaxed);
    order()[position & (shape_.slots - 1)].store((position + 1) << 16 | index,
                                                 std::memory_order_release);
  }

  // Takes the oldest posted receive, if there is one.
  std::optional<Claimed> Take(uint32_t context) const {
    while (true) {
      uint64_t position = header_->claimed.load(std::memory_order_acquire);
      const uint64_t entry = order()[position & (shape_.slots - 1)].load(std::memory_order_acquire);
      if (entry >> 16 <= position) return std::nullopt;
      const uint32_t index = entry & 0xffff;
      Claim expected = Posted(position);
      const Claim mine = {Claim::kClaimed, expected.position, context};
      const bool won = slot(index).claim.compare_exchange_strong(expected, mine);
      header_->claimed.compare_exchange_strong(position, position + 1);
      if (won) return Claimed{index, mine};
    }
  }

  // Ends a claim, as kFilled or kAbandoned. False if the queue has been cleared or destroyed since.
  bool Finish(Claimed taken, Claim::State state) const {
    const Claim finished = {state, taken.claim.position, taken.claim.context};
    return slot(taken.index).claim.compare_exchange_strong(taken.claim, finished);
  }

  // Passes a claim on to another context, or to the broker, which is context 0.
  bool HandOver(Claimed& taken, uint32_t context) const {
    Claim old = std::exchange(taken.claim, {Claim::kClaimed, taken.claim.position, context});
    return slot(taken.index).claim.compare_exchange_strong(old, taken.claim);
  }

  // Fetches the slot that the next sender will take, while nobody is waiting for it.
  void PrefetchNext() const {
    const uint64_t position = header_->claimed.load(std::memory_order_relaxed);
    const uint64_t entry = order()[position & (shape_.slots - 1)].load(std::memory_order_relaxed);
    if (entry >> 16 == position + 1) slot(entry & 0xffff).Prefetch();
  }

  bool BelowLimit() const {
    const uint32_t limit = header_->limit.load(std::memory_order_relaxed);
    if (limit == 0) return false;
    const uint64_t claimed = header_->claimed.load();
    return header_->posted.load() - claimed < limit;
  }

 private:
  static Claim Posted(uint64_t position) {
    return {Claim::kPosted, static_cast<uint32_t>(position) & 0xfffffff, 0};
  }
  std::atomic<uint64_t>* order() const {
    return reinterpret_cast<std::atomic<uint64_t>*>(&slot(shape_.slots));
  }

  QueueHeader* header_;
  QueueShape shape_;
};

// A word of a completion ring: it points to a finished slot.
struct alignas(8) Completion {
  static constexpr uint32_t kSinks = 1 << 20;

  uint64_t lap : 20;  // How often this word has been written.
  uint64_t sink : 20;
  uint64_t slot : 16;
  uint64_t tag : 8;  // Low bits of the slot's position, which expose a stale or repeated word.
};

// The header of a completion ring, which its words follow. Send completions never come here: their
// producer is the CQ's own process.
struct alignas(128) CompletionRing {
  enum Arming : uint8_t { kUnarmed, kSolicited, kAny };

  static size_t Bytes(uint32_t order) {
    return sizeof(CompletionRing) + (sizeof(Completion) << order);
  }

  // Gives the position of the new word, or nothing if the CQ overruns or is gone.
  std::optional<uint64_t> Publish(uint32_t sink, const SharedQueue::Claimed& taken) {
    const uint32_t bits = order;
    while (!failed.load(std::memory_order_relaxed)) {
      uint64_t position = tail.load(std::memory_order_acquire);
      if (position >= known_room.load(std::memory_order_relaxed)) {
        const uint64_t fresh = room.load(std::memory_order_acquire);
        if (position >= fresh) break;
        known_room.store(fresh, std::memory_order_relaxed);
      }
      std::atomic<Completion>& word = Word(position, bits);
      Completion old = word.load(std::memory_order_acquire);
      const Completion next = {Lap(position, bits), sink, taken.index,
                               taken.claim.position & 0xffU};
      const bool won = ((old.lap + 1U) & kLapMask) == next.lap && tail.load() == position &&
                       word.compare_exchange_strong(old, next);
      const uint64_t published = position;
      tail.compare_exchange_strong(position, position + 1);
      if (won) return published;
    }
    return std::nullopt;
  }

  // Fetches the next word from the core that polls it, while the sender fills its slot.
  void PrefetchTail() { PrefetchForWrite(&Word(tail.load(std::memory_order_relaxed), order)); }

  // For the owner: whether the word at `position` has been published, and the word if so.
  bool Has(uint64_t position) { return Read(position).lap == Lap(position, order); }
  Completion Read(uint64_t position) { return Word(position, order).load(); }

  // For the owner: replaces a word that it has not consumed yet.
  void Rewrite(uint64_t position, Completion word) {
    word.lap = Lap(position, order);
    Word(position, order).store(word);
  }

  // Whether the word at `position` calls for a completion event.
  bool WantsEvent(uint64_t position, bool solicited) const {
    const uint64_t word = armed.load();
    return (word & 3) >= (solicited ? kSolicited : kAny) && position >= word >> 2;
  }

  uint32_t order;  // The ring has 2^order words.
  std::atomic<bool> failed;
  std::atomic<uint64_t> armed;  // The first position that counts << 2 | Arming.
  alignas(128) std::atomic<uint64_t> tail;
  std::atomic<uint64_t> known_room;         // Spares senders a read of the owner's cache line.
  alignas(128) std::atomic<uint64_t> room;  // The first position that would overrun the CQ.

 private:
  static constexpr uint32_t kLapMask = (1 << 20) - 1;

  static uint32_t Lap(uint64_t position, uint32_t bits) {
    return ((position >> bits) + 1) & kLapMask;
  }
  std::atomic<Completion>& Word(uint64_t position, uint32_t bits) {
    return reinterpret_cast<std::atomic<Completion>*>(this + 1)[position & ((1U << bits) - 1)];
  }
};

// A position for events that are not tied to a word of the ring.
inline constexpr uint64_t kAnyPosition = UINT64_MAX;

}  // namespace softhca

#endif  // SIM_SOFTHCA_COMMON_RINGS_H_
