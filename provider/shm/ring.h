// A queue of packets in shared memory, with one writer and one reader. Each side owns its end, and
// uses it from one thread at a time. Neither ever waits for the other, and a packet appears with a
// single store, so a writer that dies half-way leaves nothing to repair.
//
// A *position* counts cells, 64 to a lap, and wraps. A packet starts with its *stamp*, which names
// its position. The reader polls the word where the next stamp will be, so a small packet and the
// news of it arrive in one cache line.

#ifndef PROVIDER_SHM_RING_H_
#define PROVIDER_SHM_RING_H_

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace xrcm::ofi::shm {

inline constexpr size_t kCellSize = 64;
inline constexpr uint32_t kCellsPerRing = 62;
inline constexpr uint32_t kLap = 64;
inline constexpr uint32_t kMaxCellsPerPacket = 8;

struct Stamp {
  static constexpr uint16_t kNoBuffer = UINT16_MAX;

  uint32_t position_plus_one;  // So that a word of zeros is no stamp for a new ring.
  uint16_t size;
  uint16_t buffer;  // Which of the writer's buffers holds the bytes, if they do not follow here.
};

// The largest packet that the ring itself holds.
inline constexpr size_t kMaxRingPacketSize = kMaxCellsPerPacket * kCellSize - sizeof(Stamp);

// All zeros when it is new.
struct Ring {
  // The reader's position. The writer looks at it only when it runs out of room.
  alignas(kCellSize) std::atomic<uint32_t> consumed;

  // These seldom change, so both sides keep the line in their caches.
  alignas(kCellSize) std::atomic<bool> polled;  // The reader needs no doorbell.
  std::atomic<bool> wants_room;    // The writer asks for a wake-up after the next read.
  std::atomic<bool> allows_reads;  // The writer's offered memory may be read.

  alignas(kCellSize) uint64_t words[kCellsPerRing * kCellSize / sizeof(uint64_t)];

  uint64_t* CellAt(uint32_t position) {
    return &words[position % kLap * (kCellSize / sizeof(uint64_t))];
  }
};

static_assert(sizeof(Ring) == 4096);

// Keeps earlier stores ahead of later loads. Two sides that each store, call this and then load
// cannot both miss the other's store.
inline void OrderStoresBeforeLoads() {
#ifdef __SANITIZE_THREAD__  // It has no fences.
  static std::atomic<int> word;
  ++word;
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

constexpr uint32_t CellsFor(size_t size_in_ring) {
  return static_cast<uint32_t>((sizeof(Stamp) + size_in_ring + kCellSize - 1) / kCellSize);
}

// A lap ends where the largest packet would no longer fit, so no packet is ever split.
constexpr uint32_t PositionAfter(uint32_t position, uint32_t cells) {
  const bool ends_lap = position % kLap + cells > kCellsPerRing - kMaxCellsPerPacket;
  return ends_lap ? (position | (kLap - 1)) + 1 : position + cells;
}

class RingWriter {
 public:
  RingWriter() = default;
  explicit RingWriter(Ring& ring) : ring_(&ring) {}

  Ring& ring() const { return *ring_; }
  uint32_t position() const { return position_; }
  // Whether the reader has finished with the packet that was written at `position`, however long
  // ago.
  bool IsConsumed(uint32_t position) const {
    const uint32_t consumed = ring_->consumed.load(std::memory_order_acquire);
    return position - consumed >= position_ - consumed;
  }

  // The cell after the packet must be free too, since Publish may clear it.
  bool HasRoom(uint32_t cells) {
    const uint32_t next = PositionAfter(position_, cells);
    if (next - consumed_ < kLap) [[likely]]
      return true;
    consumed_ = ring_->consumed.load(std::memory_order_acquire);
    return next - consumed_ < kLap;
  }

  // These two need room. Write the bytes, and then publish them.
  char* next_bytes() const { return reinterpret_cast<char*>(ring_->CellAt(position_) + 1); }
  void Publish(uint32_t cells, size_t size, uint16_t buffer = Stamp::kNoBuffer) {
    const uint32_t next = PositionAfter(position_, cells);
    // The reader looks at the next cell at once, and must not take old payload for a stamp.
    const uint64_t own_cells = ((uint64_t{1} << cells) - 1) << position_ % kLap;
    const uint64_t first_cell = uint64_t{1} << position_ % kLap;
    payload_cells_ = (payload_cells_ | own_cells) & ~first_cell;
    if ((payload_cells_ >> next % kLap & 1) != 0) {
      // A stamp of the lap before.
      StoreStamp(next, {next + 1 - kLap, 0, 0}, std::memory_order_relaxed);
    }
    StoreStamp(position_, {position_ + 1, static_cast<uint16_t>(size), buffer},
               std::memory_order_release);
    position_ = next;
  }

 private:
  void StoreStamp(uint32_t position, Stamp stamp, std::memory_order order) {
    std::atomic_ref(*ring_->CellAt(position)).store(std::bit_cast<uint64_t>(stamp), order);
  }

  Ring* ring_ = nullptr;
  uint32_t position_ = 0;
  uint32_t consumed_ = 0;       // As last seen.
  uint64_t payload_cells_ = 0;  // A bit for each cell that starts with payload, and not a stamp.
};

class RingReader {
 public:
  RingReader() = default;
  explicit RingReader(Ring& ring) : cell_(ring.CellAt(0)), ring_(&ring) {}

  Ring& ring() const { return *ring_; }

  bool has_packet() const { return stamp().position_plus_one == position_ + 1; }
  // These are of the next packet, if there is one.
  Stamp stamp() const {
    return std::bit_cast<Stamp>(std::atomic_ref(*cell_).load(std::memory_order_acquire));
  }
  const char* bytes() const { return reinterpret_cast<const char*>(cell_ + 1); }
  // Gives the packet's cells, and its buffer, back to the writer.
  void Consume(uint32_t cells) {
    position_ = PositionAfter(position_, cells);
    cell_ = ring_->CellAt(position_);
    ring_->consumed.store(position_, std::memory_order_release);
  }

 private:
  uint64_t* cell_ = nullptr;
  uint32_t position_ = 0;
  Ring* ring_ = nullptr;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_RING_H_
