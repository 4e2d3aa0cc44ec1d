#include "provider/protocol/messenger.h"

#include <algorithm>

namespace xrcm::ofi {

Messenger::Messenger(const Options& options, CompletionSink& sent, CompletionSink& received)
    : backlog_limit_(options.backlog_limit),
      waits_(*options.channels.counters),
      mr_cache_({options.channels.rails.begin(), options.channels.rails.end()}, options.mr_cache),
      channels_(options.channels, *this),
      sender_(mr_cache_, control_, sent),
      receiver_(mr_cache_, control_, received, options.unexpected_bytes,
                *options.channels.counters),
      rma_initiator_(options.rma_initiator, mr_cache_, control_),
      rma_server_(options.rma_server, channels_.own_address(), mr_cache_),
      fences_(options.orders_rma, sender_, sent, rma_initiator_) {}

int Messenger::Send(const Address& destination, const Operation& operation) {
  if (broken()) [[unlikely]]
    return -broken().code;
  Peer& peer = PeerAt(destination);
  // Only injects are refused, since the application's own buffers limit its other sends. Empty ones
  // are exempt: Open MPI may ack a synchronous send with one, and recurses on FI_EAGAIN.
  if (peer.waiting_messages() + peer.fenced >= backlog_limit_ && operation.has(FI_INJECT) &&
      std::ranges::any_of(operation.segments, &iovec::iov_len)) [[unlikely]] {
    Progress();
    return -FI_EAGAIN;
  }
  if (fences_.Blocks(peer, operation.flags)) [[unlikely]]
    return fences_.Add(peer, operation);
  return sender_.StartSend(peer, operation);
}

int Messenger::Access(const Address& target, const RmaOperation& operation) {
  if (broken()) [[unlikely]]
    return -broken().code;
  if (operation.has(FI_INJECT) && operation.source.size() > kInjectSize) return -FI_EMSGSIZE;
  Peer& peer = PeerAt(target);
  // An inject has no context by which its caller could know an error entry, so it fails here.
  if (peer.gone() && operation.has(kSilent)) return -peer.failure().code;
  // One buffer can serve any number of these, so nothing else limits them.
  if (peer.open_accesses + peer.fenced >= backlog_limit_) [[unlikely]] {
    Progress();
    return -FI_EAGAIN;
  }
  if (fences_.Blocks(peer, operation.flags)) {
    fences_.Add(peer, operation);
  } else {
    rma_initiator_.Start(peer, operation);
  }
  return 0;
}

int Messenger::Receive(const Address* source, const Operation& operation, size_t min_room) {
  if (broken()) [[unlikely]]
    return -broken().code;
  ++calls_since_release_;
  mr_cache_.NoteNewReceive();
  return receiver_.StartReceive(source != nullptr ? &PeerAt(*source) : nullptr, operation,
                                min_room);
}

void Messenger::Cancel(const void* context) {
  if (receiver_.CancelReceive(context)) return;
  if (!fences_.Cancel(context)) channels_.CancelMessage(context);
  fences_.StartUnblocked();
}

bool Messenger::Progress() {
  const bool busy = channels_.Progress();
  FollowUpPoll(busy, /*calls_per_release=*/1);
  return busy;
}

// An MPI polls until it finds nothing, and only then returns a message. So that poll must be short.
void Messenger::ProgressBriefly() {
  FollowUpPoll(channels_.ProgressBriefly(), /*calls_per_release=*/64);
}

void Messenger::FollowUpPoll(bool busy, uint32_t calls_per_release) {
  if (!fences_.empty()) [[unlikely]]
    fences_.StartUnblocked();
  if (!busy) {
    mr_cache_.EvictStale();
    if (calls_since_release_ == 0) return;
    if (calls_since_release_ >= calls_per_release) [[unlikely]]
      return ReleaseIdleMemory();
  }
  ++calls_since_release_;
}

void Messenger::ReleaseIdleMemory() {
  calls_since_release_ = 0;
  control_.ReleaseIdleMemory();
  sender_.sends().ReleaseIdleMemory();
  sender_.server().ReleaseIdleMemory();
  receiver_.ReleaseIdleMemory();
  rma_initiator_.ReleaseIdleMemory();
  rma_server_.ReleaseIdleMemory();
}

size_t Messenger::SurveyWaits(TimePoint now) {
  waits_.BeginSurvey(MonotonicNanoseconds(now));
  // Of the operations that one survey finds, the first counts as the oldest. A receive is the most
  // likely to wait for long, so the receives go first.
  size_t visited = receiver_.SurveyWaits(waits_);
  visited += sender_.sends().SurveyWaits(waits_);
  return visited + rma_initiator_.SurveyWaits(waits_);
}

// A close waits until its throttled injects are pulled. Two closing endpoints could wait for each
// other, so one that holds any refuses its own unexpected messages.
void Messenger::BeginClose() {
  closing_ = true;
  rma_server_.StopPinning();
  if (sender_.sends().keeps_injects()) receiver_.RefuseUnexpected();
}

std::unique_ptr<Channel> Messenger::CreateChannel(ChannelContext& context, uint64_t peer_id) {
  return std::make_unique<Peer>(context, peer_id);
}

void Messenger::OnChannelCreated(Channel& channel) {
  auto& peer = static_cast<Peer&>(channel);
  if (peer.address().has_service()) peer.queues = &service_queues_[peer.address().ServiceName().id];
  peer.queues->tagged.name = peer.queues->untagged.name = peer.name();
}

void Messenger::OnPacket(Channel& channel, const Header& header, Bytes body) {
  auto& peer = static_cast<Peer&>(channel);
  if (header.kind <= PacketKind::kRendezvous) [[likely]] {
    if (!closing_) [[likely]]
      return receiver_.OnMessage(peer, header, body);
    AckRequest request;
    if (header.kind == PacketKind::kRendezvous && TakePart(body, request)) {
      control_.SendAck(peer, request.cookie, FI_ESHUTDOWN);
    }
  } else if (header.kind == PacketKind::kAck) {
    sender_.sends().OnAck(peer, header);
  } else if (header.kind == PacketKind::kPull) {
    sender_.server().OnPull(peer, header, body);
  } else if (header.kind == PacketKind::kThrottle) {
    sender_.OnThrottle(peer, header.data != 0);
  } else if (header.kind == PacketKind::kRmaRequest) {
    rma_server_.OnRequest(peer, header, body);
  } else if (header.kind == PacketKind::kRmaReply) {
    rma_initiator_.OnReply(peer, header, body);
  } else if (header.kind <= PacketKind::kAbort) {
    receiver_.reader().OnAnswer(peer, header, body);
  }
}

void Messenger::OnPeerFailed(Channel& channel, const Failure& failure) {
  sender_.sends().OnPeerFailed(static_cast<Peer&>(channel), failure);
  receiver_.reader().OnPeerFailed(static_cast<Peer&>(channel), failure);
  rma_initiator_.OnPeerFailed(static_cast<Peer&>(channel), failure);
  fences_.OnPeerFailed(static_cast<Peer&>(channel), failure);
}

void Messenger::OnBroken(const Failure& failure) { receiver_.FailPostedReceives(failure); }

}  // namespace xrcm::ofi
