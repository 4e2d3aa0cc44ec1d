#include "provider/protocol/message_sender.h"

#include "provider/common/copy_bytes.h"

namespace xrcm::ofi {
namespace {

Header EagerHeaderFor(const Operation& operation) {
  const bool has_data = operation.has(FI_REMOTE_CQ_DATA);
  return {.tag = operation.tag,
          .data = has_data ? operation.data : 0,
          .kind = PacketKind::kEager,
          .flags = static_cast<uint16_t>((operation.has(FI_TAGGED) ? kIsTagged : 0) |
                                         (has_data ? kHasData : 0) |
                                         (operation.has(FI_MATCH_COMPLETE) ? kAckOnMatch : 0))};
}

}  // namespace

int MessageSender::StartSend(Peer& peer, const Operation& operation) {
  if (operation.segments.size() == 1 && !operation.has(FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)) {
    const auto [start, size] = operation.segments.front();
    const Bytes payload(static_cast<const char*>(start), size);
    if (peer.is_local() && TrySendAtOnce(peer, operation, payload)) return 0;
    if (size <= kMaxInlineSize - sizeof(Header) && !peer.gone()) {
      SubmitInline(peer, operation, payload);
      return 0;
    }
  }
  return SubmitSend(peer, operation);
}

// Within a node, a plain eager message is delivered by one copy, and so needs no Send.
bool MessageSender::TrySendAtOnce(Peer& peer, const Operation& operation, Bytes payload) {
  if (peer.throttles_us ||
      payload.size() > (operation.has(FI_INJECT) ? kInjectSize : kEagerLimit) ||
      !peer.TryDeliver(EagerHeaderFor(operation), payload)) {
    return false;
  }
  peer.CountSent(payload.size());
  sink_.ReportTransfer({operation.context, FI_SEND | (operation.flags & (FI_MSG | FI_TAGGED))},
                       kNoSource, kSuccess, operation.has(FI_COMPLETION));
  return true;
}

// What SubmitSend does with a plain message that fits beside its header. No throttle applies to it.
void MessageSender::SubmitInline(Peer& peer, const Operation& operation, Bytes payload) {
  Send& send = AddSend(peer, operation, payload.size());
  CopyBytes(send.ExtendHead(payload.size()), payload);
  Submit(peer, send);
}

Send& MessageSender::AddSend(Peer& peer, const Operation& operation, size_t size) {
  Send& send = sends_.Add(operation.context, operation.flags);
  send.SetHeader(EagerHeaderFor(operation));
  send.wakes_peer = false;
  send.size = size;
  peer.CountSent(size);
  return send;
}

void MessageSender::Submit(Peer& peer, Send& send) {
  send.packets_in_channel = 1;
  ++peer.open_sends;
  peer.Submit(send);
}

int MessageSender::SubmitSend(Peer& peer, const Operation& operation) {
  size_t size = 0;
  for (const iovec& segment : operation.segments) size += segment.iov_len;
  if (size > kInjectSize && operation.has(FI_INJECT)) return -FI_EMSGSIZE;
  // An inject has no context by which its caller could know an error entry, so it fails here.
  if (peer.gone() && operation.has(kSilent)) return -peer.failure().code;

  Send& send = AddSend(peer, operation, size);
  if (size > kEagerLimit) {
    IoVector payload;
    payload.Assign(operation.segments);
    server_.MakeEnvelope(send, peer, payload);
  } else {
    if (operation.has(FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)) {
      sends_.AwaitAck(send, peer);
      send.header().kind = PacketKind::kEagerAcked;
      send.AppendToHead(AckRequest{send.cookie});
      send.wakes_peer = !operation.has(FI_MATCH_COMPLETE);
    }
    AddPayload(send, operation, size);
    if (peer.throttles_us) [[unlikely]]
      KeepPayloadBack(send, peer);
  }
  Submit(peer, send);
  return 0;
}

void MessageSender::AddPayload(Send& send, const Operation& operation, size_t size) {
  if (send.head().size() + size <= kMaxInlineSize) {
    Gather(operation.segments, send.ExtendHead(size));
  } else if (operation.has(FI_INJECT)) {
    send.injected.resize(size);
    Gather(operation.segments, send.injected.data());
    send.tail.Assign(send.injected.data(), size);
  } else {
    send.tail.Assign(operation.segments);
  }
}

// A payload that is inline with the header is sent even so, since an envelope would save little.
void MessageSender::KeepPayloadBack(Send& send, Peer& peer) {
  if (send.tail.size() != 0) server_.MakeEnvelope(send, peer, send.tail);
}

void MessageSender::OnThrottle(Peer& peer, bool throttled) {
  peer.throttles_us = throttled;
  if (!throttled) return;
  peer.ForEachUnpostedMessage(
      [&](PacketRequest& message) { KeepPayloadBack(static_cast<Send&>(message), peer); });
}

}  // namespace xrcm::ofi
