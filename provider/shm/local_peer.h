// What an endpoint has of another on its node, or of itself: a ring each way, the other's segment,
// and a socket, which carries wake-ups and closes when the other ends. The PeerTable owns it. Used
// under the domain's lock.

#ifndef PROVIDER_SHM_LOCAL_PEER_H_
#define PROVIDER_SHM_LOCAL_PEER_H_

#include <chrono>
#include <optional>

#include "provider/shm/segment.h"
#include "provider/shm/socket.h"

namespace xrcm::ofi::shm {

struct LocalPeer {
  enum class State : uint8_t {
    kIdle,      // It is to be dialled, at `next_step`.
    kDialled,   // We have sent a hello.
    kWelcomed,  // We have answered its hello, and read its ring, but may not write yet.
    kOpen,
    kHungUp,       // We neither write nor read, and wait for it to close its side.
    kUnreachable,  // Through shared memory. `failure` says why.
    kGone,
  };

  // Tells the peer of a packet that has just been published.
  void Announce(bool urgent) {
    OrderStoresBeforeLoads();
    if (!out.ring().polled.load(std::memory_order_relaxed)) [[unlikely]]
      segment->doorbell.fetch_or(doorbell_bit);
    WakeIfArmed(urgent ? kWakeIfUrgent : kWakeAlways);
  }
  // Sends a wake-up if the peer has armed one with `reason`, and has had none from us since.
  void WakeIfArmed(uint64_t reason) {
    const uint64_t wake_up = segment->wake_up.load();
    if ((wake_up & reason) != 0 && wake_up != answered_wake_up) [[unlikely]]
      SendWakeUp(wake_up);
  }
  [[gnu::noinline]] void SendWakeUp(uint64_t wake_up);
  // From now on its reads of our memory are rejected, even one that is under way.
  void WithdrawMemory();
  // Withdraws our memory, and tells the peer that we have ended.
  void HangUp();

  // A peer that closes says so in its segment, which is sooner than by its socket.
  bool is_open() const {
    return state == State::kOpen &&
           (segment->wake_up.load(std::memory_order_relaxed) & kClosed) == 0;
  }
  bool has_ended() const {
    return state == State::kOpen ? !is_open() : state == State::kHungUp || state == State::kGone;
  }
  bool is_in_handshake() const { return state == State::kDialled || state == State::kWelcomed; }

  // Copies from the peer's address space. Returns null, or the reason why the bytes are not good.
  const char* ReadMemory(void* into, uint64_t address, size_t size);

  // What each packet needs comes first.
  RingReader in;
  RingWriter out;
  Segment* segment = nullptr;  // From kWelcomed or kOpen on, until it has gone.
  uint64_t doorbell_bit = 0;
  uint64_t answered_wake_up = 0;
  State state = State::kIdle;
  // Why its latest request was rejected. Posts wait until that verdict has been passed on.
  const char* rejection = nullptr;
  uint32_t buffers_held = 0;
  uint32_t doorbell_count = 0;

  uint64_t id = 0;
  int routes = 0;
  std::optional<uint32_t> own_ring;  // Where in our segment it writes.
  Mapping<Segment> mapping;          // Null for the endpoint itself.
  Socket socket;
  int own_event_fd = -1;  // In place of the socket, for the endpoint itself.

  pid_t pid = 0;
  uint64_t id_address = 0;  // Of a word in the peer's private memory that holds its id.
  bool kernel_refuses_reads = false;
  bool is_memory_withdrawn = false;

  int dials = 0;
  std::chrono::steady_clock::time_point next_step;  // Of the handshake.
  Failure failure;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_LOCAL_PEER_H_
