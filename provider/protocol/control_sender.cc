#include "provider/protocol/control_sender.h"

namespace xrcm::ofi {

// Closing need not wait to report an error, since the close itself fails the peer's send.
void ControlSender::SendAck(Peer& peer, uint64_t cookie, int code) {
  Send(peer, {.tag = cookie, .data = static_cast<uint64_t>(code), .kind = PacketKind::kAck},
       /*delays_close=*/code == 0);
}

void ControlSender::SendAbort(Peer& peer, uint64_t cookie) {
  Send(peer, {.tag = cookie, .kind = PacketKind::kAbort}, /*delays_close=*/false);
}

void ControlSender::SendThrottle(Peer& peer) {
  Send(peer, {.data = peer.we_throttle_it, .kind = PacketKind::kThrottle}, /*delays_close=*/false);
}

void ControlSender::SendKeyQuery(Peer& peer, const RmaRequest& request) {
  Send(peer,
       {.tag = request.key | kKeyQueryBit, .kind = PacketKind::kRmaRequest, .flags = kAsksForKeys},
       /*delays_close=*/false, &request);
}

void ControlSender::Send(Peer& peer, const Header& header, bool delays_close,
                         const RmaRequest* query) {
  if (peer.gone()) return;
  Packet& packet = *packets_.Take();
  packet.owner = this;
  packet.delays_close = delays_close;
  packet.wakes_peer = query != nullptr;
  packet.SetHeader(header);
  if (query != nullptr) packet.AppendToHead(*query);
  peer.Submit(packet);
}

void ControlSender::Packet::OnEnded(const Failure& failure) {
  if (!failure || channel->gone()) return owner->packets_.Give(this);
  delays_close = false;
  // A throttle that is sent again may arrive after a newer one, so it carries the current state.
  if (header().kind == PacketKind::kThrottle) {
    header().data = static_cast<Peer*>(channel)->we_throttle_it;
  }
  channel->Submit(*this);
}

}  // namespace xrcm::ofi
