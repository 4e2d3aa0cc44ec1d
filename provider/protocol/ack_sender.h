// Sends the kAck that a message's sender waits for. The MessageReceiver owns it, and uses it under
// the domain's lock.

#ifndef PROVIDER_PROTOCOL_ACK_SENDER_H_
#define PROVIDER_PROTOCOL_ACK_SENDER_H_

#include "provider/common/list.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/peer.h"

namespace xrcm::ofi {

class AckSender {
 public:
  // `code` is 0, or the errno for which the message could not be taken.
  void SendAck(Peer& peer, uint64_t cookie, int code);

 private:
  struct Ack final : PacketRequest, Pooled<Ack> {
    Ack() : PacketRequest(Lane::kControl) {}
    void OnEnded(const Failure& failure) override;

    AckSender* owner = nullptr;
  };

  Pool<Ack> acks_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_ACK_SENDER_H_
