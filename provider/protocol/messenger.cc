#include "provider/protocol/messenger.h"

namespace xrcm::ofi {

Messenger::Messenger(const Options& options, CompletionSink& sent, CompletionSink& received)
    : backlog_limit_(options.backlog_limit),
      mr_cache_(*options.channels.rails.front(), options.mr_cache),
      channels_(options.channels, *this),
      sender_(channels_.own_address(), mr_cache_, sent),
      receiver_(mr_cache_, received) {}

int Messenger::Send(const Address& destination, const Operation& operation) {
  if (broken()) [[unlikely]]
    return -broken().code;
  Peer& peer = PeerAt(destination);
  if (peer.waiting_messages() >= backlog_limit_) [[unlikely]] {
    Progress();
    return -FI_EAGAIN;
  }
  return sender_.StartSend(peer, operation);
}

int Messenger::Receive(const Address* source, const Operation& operation, size_t min_room) {
  if (broken()) [[unlikely]]
    return -broken().code;
  return receiver_.StartReceive(source != nullptr ? &PeerAt(*source) : nullptr, operation,
                                min_room);
}

void Messenger::Cancel(const void* context) {
  if (!receiver_.CancelReceive(context)) channels_.CancelMessage(context);
}

bool Messenger::Progress() {
  const bool busy = channels_.Progress();
  if (!busy) mr_cache_.EvictStale();
  return busy;
}

std::unique_ptr<Channel> Messenger::CreateChannel(ChannelContext& context, uint64_t peer_id) {
  return std::make_unique<Peer>(context, peer_id);
}

void Messenger::OnPacket(Channel& channel, const Header& header, Bytes body) {
  auto& peer = static_cast<Peer&>(channel);
  if (header.kind == PacketKind::kAck) {
    sender_.OnAck(peer, header);
  } else if (!closing_) {
    receiver_.OnMessage(peer, header, body);
  }
}

void Messenger::OnPeerFailed(Channel& channel, const Failure& failure) {
  sender_.OnPeerFailed(static_cast<Peer&>(channel), failure);
}

void Messenger::OnBroken(const Failure& failure) { receiver_.FailPostedReceives(failure); }

}  // namespace xrcm::ofi
