// Lends the buffers of an endpoint's segment to packets that are too large for a ring. All peers
// share a few, so the memory does not grow with their number. A peer that is stopped keeps what it
// has, and only then are more brought into use. The rail owns it, under the domain's lock.

#ifndef PROVIDER_SHM_BUFFER_POOL_H_
#define PROVIDER_SHM_BUFFER_POOL_H_

#include <chrono>
#include <optional>
#include <vector>

#include "provider/shm/local_peer.h"

namespace xrcm::ofi::shm {

class BufferPool {
 public:
  static constexpr uint32_t kBuffersPerPeer = 16;
  static constexpr uint32_t kSharedBuffers = 32;

  // A buffer for the next packet in the peer's ring, which must then be published. If there is none
  // for now, the peers that hold them are woken.
  std::optional<uint16_t> Lend(LocalPeer& peer);
  // For a peer that will read no more.
  void TakeBackFrom(const LocalPeer& peer);

 private:
  struct Loan {
    LocalPeer* peer;
    uint32_t position;  // Of the packet in that peer's ring.
    uint16_t buffer;
    bool overdue = false;  // It no longer counts against kSharedBuffers.
    // Set when another packet first has to wait for a buffer.
    std::optional<std::chrono::steady_clock::time_point> due_at = {};
  };

  bool CanLendTo(const LocalPeer& peer) const;
  template <typename Predicate>
  void TakeBackIf(const Predicate& is_over);
  void WaitForHolders();

  std::vector<Loan> loans_;
  std::vector<uint16_t> idle_;
  size_t overdue_ = 0;
};

// Asks for the peer to read its ring, and to wake us when it has.
inline void AskForRoom(LocalPeer& peer) {
  std::atomic<bool>& wants_room = peer.out.ring().wants_room;
  if (!wants_room.load(std::memory_order_relaxed)) wants_room = true;
  peer.WakeIfArmed(kWakeIfUrgent);
}

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_BUFFER_POOL_H_
