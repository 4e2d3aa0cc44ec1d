// Sends acks, aborts, throttles and key queries, for which nobody has a timeout. Each is sent again
// until it is delivered or the peer is gone, so each must be harmless when it comes twice. The
// Messenger owns this, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_CONTROL_SENDER_H_
#define PROVIDER_PROTOCOL_CONTROL_SENDER_H_

#include "provider/common/list.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/peer.h"
#include "provider/protocol/rma_packets.h"

namespace xrcm::ofi {

class ControlSender {
 public:
  // `code` is 0, or the errno for which the message could not be taken.
  void SendAck(Peer& peer, uint64_t cookie, int code);
  // The send has failed, so its payload will not come.
  void SendAbort(Peer& peer, uint64_t cookie);
  // Tells the peer its Peer::we_throttle_it.
  void SendThrottle(Peer& peer);
  void SendKeyQuery(Peer& peer, const RmaRequest& request);

  void ReleaseIdleMemory() { packets_.ReleaseIdleItems(); }

 private:
  struct Packet final : PacketRequest, Pooled<Packet> {
    Packet() : PacketRequest(Lane::kControl) {}
    void OnEnded(const Failure& failure) override;

    ControlSender* owner = nullptr;
  };

  void Send(Peer& peer, const Header& header, bool delays_close, const RmaRequest* query = nullptr);

  Pool<Packet> packets_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_CONTROL_SENDER_H_
