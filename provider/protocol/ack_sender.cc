#include "provider/protocol/ack_sender.h"

namespace xrcm::ofi {

void AckSender::SendAck(Peer& peer, uint64_t cookie, int code) {
  if (peer.gone()) return;
  Ack& ack = *acks_.Take();
  ack.owner = this;
  // Closing need not wait to report an error, since the close itself fails the peer's send.
  ack.delays_close = code == 0;
  ack.SetHeader({.tag = cookie, .data = static_cast<uint64_t>(code), .kind = PacketKind::kAck});
  peer.Submit(ack);
}

// The peer waits for its ack without a deadline, so the ack is sent again until that peer is gone.
// Only the first attempt delays a close.
void AckSender::Ack::OnEnded(const Failure& failure) {
  delays_close = false;
  if (failure && !channel->gone()) return channel->Submit(*this);
  owner->acks_.Give(this);
}

}  // namespace xrcm::ofi
