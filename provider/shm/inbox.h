// The rings in an endpoint's own segment. It gives one to each peer, and finds those that have
// packets. It polls the rings of a few busy peers directly, and the other peers ring a doorbell, so
// an empty poll costs the same however many there are. The rail owns it, under the domain's lock.

#ifndef PROVIDER_SHM_INBOX_H_
#define PROVIDER_SHM_INBOX_H_

#include <array>
#include <vector>

#include "provider/shm/local_peer.h"

namespace xrcm::ofi::shm {

class Inbox {
 public:
  static constexpr size_t kMaxPolledRings = 8;

  explicit Inbox(Segment& segment) : segment_(segment) {}

  // Gives the peer an empty ring. False if none is left.
  bool Add(LocalPeer& peer);
  // The peer must never write to its ring again.
  void Remove(LocalPeer& peer);

  // If neither is true, no ring has a packet.
  bool is_doorbell_ringing() const {
    return segment_.doorbell.load(std::memory_order_relaxed) != 0;
  }
  bool has_polled_packet() const {
    for (size_t i = 0; i < polled_count_; ++i) {
      if (polled_[i]->in.has_packet()) return true;
    }
    return false;
  }

  // These pass on at most a ring's worth from each peer. False if that was nothing.
  [[gnu::noinline]] bool ReadPolledRings(Rail::Listener& listener);
  [[gnu::noinline]] void AnswerDoorbell(Rail::Listener& listener);
  static bool PassOnPackets(LocalPeer& peer, Rail::Listener& listener);

 private:
  void StartPolling(LocalPeer& peer);
  void RingDoorbellIfUnread(const LocalPeer& peer);

  Segment& segment_;
  size_t polled_count_ = 0;
  std::array<LocalPeer*, kMaxPolledRings> polled_ = {};
  size_t replacements_ = 0;
  std::vector<LocalPeer*> writers_;  // By ring. Null for one that is free.
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_INBOX_H_
