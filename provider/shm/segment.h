// A *segment* is the shared memory of one endpoint: the rings that its peers write to, and the
// buffers that hold its own larger packets. It is a memfd, so it has no name and ends with its last
// mapping. Its pages take memory only once they are used. docs/shared-memory.md has the format.

#ifndef PROVIDER_SHM_SEGMENT_H_
#define PROVIDER_SHM_SEGMENT_H_

#include <memory>

#include "provider/rail/rail.h"
#include "provider/shm/ring.h"
#include "provider/shm/uninherited_fd.h"

namespace xrcm::ofi::shm {

inline constexpr uint32_t kMaxPeers = 512;
inline constexpr uint32_t kMaxBuffers = 128 + kMaxPeers;

// The low bits of Segment::wake_up. The others count the times that it was armed.
inline constexpr uint64_t kWakeIfUrgent = 1;  // For `wakes_peer`, and for a writer without room.
inline constexpr uint64_t kWakeAlways = 2;
inline constexpr uint64_t kClosed = 4;
inline constexpr uint64_t kOneArming = 8;

struct Segment {
  // The writer of ring N sets bit N % 64 after each packet, unless that ring is polled.
  alignas(128) std::atomic<uint64_t> doorbell;
  // Only the owner writes it, so a peer that stops cannot keep others from sending their wake-ups.
  alignas(128) std::atomic<uint64_t> wake_up;
  alignas(4096) Ring rings[kMaxPeers];
  char buffers[kMaxBuffers][kMaxPacketSize];
};

static_assert(kMaxPacketSize % kCellSize == 0 && kMaxPacketSize <= UINT16_MAX);

constexpr uint64_t DoorbellBit(uint32_t ring) { return uint64_t{1} << ring % 64; }

template <typename T>
struct Unmapper {
  void operator()(T* start) const;
};
// The child of a fork does not get these.
template <typename T>
using Mapping = std::unique_ptr<T, Unmapper<T>>;

// Each of these gives nothing, with errno set, if it fails.
UninheritedFd CreateSegmentFile();
// Refuses a file that is not a segment, or that could shrink under the mapping.
Mapping<Segment> MapSegment(int fd);
// A word of this process's own, which is not shared.
Mapping<uint64_t> MapPrivateWord();

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_SEGMENT_H_
