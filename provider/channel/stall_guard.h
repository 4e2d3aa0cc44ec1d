// Decides when a channel must be *held back*, because its peer has no receive buffers and its
// packets block those to other peers. A channel that is held back pauses, and then posts one
// request at a time until a packet is delivered. Its channel owns this.

#ifndef PROVIDER_CHANNEL_STALL_GUARD_H_
#define PROVIDER_CHANNEL_STALL_GUARD_H_

#include <chrono>
#include <cstdint>

namespace xrcm::ofi {

class StallGuard {
 public:
  bool holds_back() const { return cuts_ != 0; }

  // For a tick that finds one of the channel's packets at the head of the queue. True once it has
  // been there for too long: 300 ms, or 100 ms if the peer is known to be stalled. A fabric that
  // has failed looks like a stall too, and each cut starts the transport's retries anew. So where
  // another rail could take over, it waits 700 ms, by when those retries have ended by default.
  bool CountTickAtHead(bool has_other_rails) {
    if (ticks_at_head_ < UINT8_MAX) ++ticks_at_head_;
    return ticks_at_head_ >= (holds_back() ? 2 : has_other_rails ? 8 : 4);
  }
  void NoteMovement() { ticks_at_head_ = 0; }

  // Gives the pause before the next try. It grows, since each try can block the other peers again.
  std::chrono::milliseconds HoldBack() {
    constexpr int kMostDoublings = 4;
    ticks_at_head_ = 0;
    if (cuts_ <= kMostDoublings) ++cuts_;
    return std::chrono::milliseconds(200 << (cuts_ - 1));
  }
  void StopHoldingBack() { cuts_ = 0; }

 private:
  uint8_t ticks_at_head_ = 0;
  uint8_t cuts_ = 0;  // In a row.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_STALL_GUARD_H_
