#include "provider/protocol/message_sender.h"

#include "provider/common/log.h"

namespace xrcm::ofi {

int MessageSender::StartSend(Peer& peer, const Operation& operation) {
  size_t size = 0;
  for (const iovec& segment : operation.segments) size += segment.iov_len;
  if (size > kInjectSize && operation.has(FI_INJECT)) return -FI_EMSGSIZE;
  // An inject has no context by which its caller could know an error entry, so it fails here.
  if (peer.gone() && operation.has(kSilent)) return -peer.failure().code;

  Send& send = *sends_.Take();
  send.owner = this;
  send.context = operation.context;
  send.flags = operation.flags;
  const bool has_data = operation.has(FI_REMOTE_CQ_DATA);
  send.SetHeader({.tag = operation.tag,
                  .data = has_data ? operation.data : 0,
                  .kind = PacketKind::kEager,
                  .flags = static_cast<uint16_t>(
                      (operation.has(FI_TAGGED) ? kIsTagged : 0) | (has_data ? kHasData : 0) |
                      (operation.has(FI_MATCH_COMPLETE) ? kAckOnMatch : 0))});

  if (size <= kEagerLimit) {
    if (operation.has(FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)) {
      RequestAck(send, PacketKind::kEagerAcked);
    }
    AddPayload(send, operation, size);
  } else if (const int result = AddRemoteSegments(send, operation); result != 0) {
    sends_.Give(&send);
    return result;
  }
  send.in_channel = true;
  peer.Submit(send);
  return 0;
}

void MessageSender::RequestAck(Send& send, PacketKind kind) {
  send.header().kind = kind;
  send.cookie = ++last_cookie_;
  send.AppendToHead(AckRequest{own_address_, send.cookie});
  awaiting_ack_.emplace_hint(awaiting_ack_.end(), send.cookie, &send);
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

int MessageSender::AddRemoteSegments(Send& send, const Operation& operation) {
  IoVector buffers;
  buffers.Assign(operation.segments);
  if (const Failure failure = mr_cache_.Register(buffers, Access::kRemoteRead, send.regions)) {
    FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
    return -failure.code;
  }
  RequestAck(send, PacketKind::kRendezvous);
  const Region* region = send.regions.data();
  for (const auto& [start, size] : buffers.segments()) {
    send.AppendToHead(RemoteSegment{reinterpret_cast<uintptr_t>(start), size, (*region++)->rkey});
  }
  return 0;
}

void MessageSender::Send::OnEnded(const Failure& failure) {
  in_channel = false;
  if (failure) [[unlikely]] {
    if (cookie != 0) return owner->EndWaitForAck(*this, failure);
    // If an ack has come, the packet did arrive, whatever the rail says of it.
    if (header().kind == PacketKind::kEager) outcome = failure;
  }
  owner->CompleteIfDone(*this);
}

void MessageSender::OnAck(const Peer& peer, const Header& header) {
  const auto found = awaiting_ack_.find(header.tag);
  if (found == awaiting_ack_.end() || found->second->channel != &peer) return;
  const int code = static_cast<int>(header.data);
  if (code == 0) return EndWaitForAck(*found->second, {});
  EndWaitForAck(*found->second, {FI_EIO, peer.address().ToString() +
                                             " could not take a message: " + fi_strerror(code)});
}

void MessageSender::OnPeerFailed(const Peer& peer, const Failure& failure) {
  for (auto next = awaiting_ack_.begin(); next != awaiting_ack_.end();) {
    Send& send = *next++->second;
    if (send.channel == &peer) EndWaitForAck(send, failure);
  }
}

void MessageSender::EndWaitForAck(Send& send, const Failure& failure) {
  awaiting_ack_.erase(std::exchange(send.cookie, 0));
  send.outcome = failure;
  // The application takes its buffer back, and the receiver must not read what it puts there next.
  if (failure) mr_cache_.Revoke(send.regions);
  send.regions = {};
  CompleteIfDone(send);
}

void MessageSender::CompleteIfDone(Send& send) {
  if (send.in_channel || send.cookie != 0) return;
  sink_.ReportTransfer({send.context, FI_SEND | (send.flags & (FI_MSG | FI_TAGGED))}, kNoSource,
                       send.outcome, (send.flags & FI_COMPLETION) != 0);
  send.outcome.code = 0;
  sends_.Give(&send);
}

}  // namespace xrcm::ofi
