// What an endpoint knows of another that it has exchanged packets with, and the work that waits for
// it. The Transport owns the peers; all of this is used under the domain's lock.

#ifndef PROVIDER_PEER_H_
#define PROVIDER_PEER_H_

#include <chrono>
#include <optional>
#include <utility>

#include "provider/list.h"
#include "provider/matcher.h"
#include "provider/session.h"

namespace xrcm::ofi {

// One work request: a packet, or an RDMA read. Whoever submits it keeps it until OnEnded.
class Transmission {
 public:
  // Called from the transport's Progress or Cancel only. It may submit.
  virtual void OnEnded(const Failure& failure) = 0;

  void SetPacket(const Header& header) {
    is_read = false;
    front.header = header;
    front_size = sizeof(header);
    payload.Assign({});
  }
  // Gives the next `size` bytes of the packet's front.
  char* Extend(size_t size) {
    return reinterpret_cast<char*>(&front) + std::exchange(front_size, front_size + size);
  }
  template <typename T>
  void Append(const T& part) {
    std::memcpy(Extend(sizeof(part)), &part, sizeof(part));
  }

  Peer* peer = nullptr;
  void* context = nullptr;  // What Cancel goes by.
  bool delays_close = true;

  // A packet is `front_size` bytes of `front`, then `payload`.
  struct {
    Header header;
    char rest[sizeof(Request) + kMaxSegments * sizeof(RemoteSegment)];
  } front;
  size_t front_size = 0;
  Buffers payload;

  bool is_read = false;
  ibv_sge read_into = {};
  RemoteSegment read_from = {};

  // The transport's.
  Link<Transmission> link;
  PacketBuffer bounce;
  bool was_posted = false;

 protected:
  ~Transmission() = default;
};

static_assert(sizeof(Transmission::front) >= Session::kMaxInline);

struct Peer {
  using Clock = std::chrono::steady_clock;

  Address address;  // Only its id, until the address vector or a Request has told the rest.
  Mailbox untagged, tagged;
  uint32_t last_sent = 0;
  uint32_t last_received = 0;

  xrcm_destination* destination = nullptr;  // From the first transmission on.
  bool verified = false;                    // The destination's Greeting is this peer's.
  bool gone = false;                        // For good.
  Failure failure;                          // Unless it is gone, only until the backlog has failed.

  // What has not been posted, or must be posted again, in order.
  List<Transmission, &Transmission::link> backlog;
  size_t backlog_size = 0;
  size_t in_flight = 0;
  // While requests come back undelivered: the last of them that has been put back in the backlog.
  Transmission* last_returned = nullptr;
  std::optional<Clock::time_point> troubled_since;
  std::optional<Clock::time_point> paused_until;

  Link<Peer> link;
  bool listed = false;  // Among the peers that Progress attends to.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PEER_H_
