#include "provider/shm/inbox.h"

#include <algorithm>
#include <cstring>

#include "provider/common/log.h"

namespace xrcm::ofi::shm {
namespace {

// A peer takes another's place among the polled ones after this many doorbells. Doing so at each
// would slow down an all-to-all.
constexpr uint32_t kDoorbellsPerReplacement = 16;

// Only a stray write can cause this. The peer then closes its side too, and both count as gone.
[[gnu::cold]] void HangUpOnDamagedRing(LocalPeer& peer) {
  FI_WARN(&provider, FI_LOG_EP_DATA, "the ring from process %d is damaged\n", peer.pid);
  peer.HangUp();
}

}  // namespace

bool Inbox::Add(LocalPeer& peer) {
  const auto index = static_cast<uint32_t>(std::ranges::find(writers_, nullptr) - writers_.begin());
  if (index == kMaxPeers) return false;
  if (index == writers_.size()) writers_.push_back(nullptr);
  writers_[index] = &peer;
  Ring& ring = segment_.rings[index];
  std::memset(static_cast<void*>(&ring), 0, sizeof(ring));
  peer.own_ring = index;
  peer.in = RingReader(ring);
  return true;
}

void Inbox::Remove(LocalPeer& peer) {
  if (!peer.own_ring) return;
  writers_[*peer.own_ring] = nullptr;
  peer.own_ring.reset();
  const auto polled = std::span(polled_).first(polled_count_);
  polled_count_ -= std::ranges::remove(polled, &peer).size();
}

bool Inbox::PassOnPackets(LocalPeer& peer, Rail::Listener& listener) {
  // It may have taken its buffers back.
  if (peer.state == LocalPeer::State::kHungUp) [[unlikely]]
    return false;
  uint32_t count = 0;
  for (; count < kCellsPerRing && peer.in.has_packet(); ++count) {
    const Stamp stamp = peer.in.stamp();
    const bool in_ring = stamp.buffer == Stamp::kNoBuffer;
    if (in_ring ? stamp.size > kMaxRingPacketSize
                : stamp.size > kMaxPacketSize || stamp.buffer >= kMaxBuffers) [[unlikely]] {
      HangUpOnDamagedRing(peer);
      return count != 0;
    }
    listener.OnPacket(
        {in_ring ? peer.in.bytes() : peer.segment->buffers[stamp.buffer], stamp.size});
    peer.in.Consume(in_ring ? CellsFor(stamp.size) : 1);
  }
  // This may miss a request that is made just now. The writer also tries again on a timer.
  std::atomic<bool>& wants_room = peer.in.ring().wants_room;
  if (wants_room.load(std::memory_order_relaxed)) [[unlikely]] {
    wants_room = false;
    peer.WakeIfArmed(kWakeIfUrgent);
  }
  return count != 0;
}

bool Inbox::ReadPolledRings(Rail::Listener& listener) {
  bool any = false;
  for (size_t i = 0; i < polled_count_; ++i) any |= PassOnPackets(*polled_[i], listener);
  return any;
}

void Inbox::AnswerDoorbell(Rail::Listener& listener) {
  for (uint64_t bits = segment_.doorbell.exchange(0); bits != 0; bits &= bits - 1) {
    for (size_t index = std::countr_zero(bits); index < writers_.size(); index += 64) {
      LocalPeer* const peer = writers_[index];
      if (peer == nullptr || peer->segment == nullptr || !PassOnPackets(*peer, listener)) continue;
      RingDoorbellIfUnread(*peer);
      if (polled_count_ < kMaxPolledRings ||
          ++peer->doorbell_count % kDoorbellsPerReplacement == 0) {
        StartPolling(*peer);
      }
    }
  }
}

void Inbox::StartPolling(LocalPeer& peer) {
  const auto polled = std::span(polled_).first(polled_count_);
  if (std::ranges::find(polled, &peer) != polled.end()) return;
  peer.in.ring().polled = true;
  if (polled_count_ < kMaxPolledRings) {
    polled_[polled_count_++] = &peer;
    return;
  }
  const LocalPeer& replaced = *std::exchange(polled_[replacements_++ % kMaxPolledRings], &peer);
  replaced.in.ring().polled = false;
  // It may have written a packet just before it could see that.
  OrderStoresBeforeLoads();
  RingDoorbellIfUnread(replaced);
}

void Inbox::RingDoorbellIfUnread(const LocalPeer& peer) {
  if (peer.own_ring && peer.in.has_packet()) segment_.doorbell |= DoorbellBit(*peer.own_ring);
}

}  // namespace xrcm::ofi::shm
