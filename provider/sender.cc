#include "provider/sender.h"

#include "provider/info.h"
#include "provider/provider.h"

namespace xrcm::ofi {

int Sender::Start(Peer& peer, const Operation& operation) {
  Buffers buffers;
  buffers.Assign(operation.segments);
  if (operation.has(FI_INJECT) && buffers.size() > kInjectSize) return -FI_EMSGSIZE;
  // The caller of an inject has no context by which to know an error entry.
  if (operation.has(kSilent) && peer.gone) return -peer.failure.code;

  Send& send = *sends_.Take();
  send.sender = this;
  send.peer = &peer;
  send.context = operation.context;
  send.flags = operation.flags;
  const bool has_data = operation.has(FI_REMOTE_CQ_DATA);
  send.SetPacket({.tag = operation.tag,
                  .data = has_data ? operation.data : 0,
                  .kind = PacketKind::kEager,
                  .flags = static_cast<uint16_t>(
                      (operation.has(FI_TAGGED) ? kIsTagged : 0) | (has_data ? kHasData : 0) |
                      (operation.has(FI_MATCH_COMPLETE) ? kAnswerOnMatch : 0))});

  if (buffers.size() <= kEagerLimit) {
    if (operation.has(FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)) {
      AskForAnswer(send, PacketKind::kAnswered);
    }
    AddPayload(send, buffers);
  } else if (const Failure failure =
                 registrar_.Register(buffers, IBV_ACCESS_REMOTE_READ, send.regions)) {
    FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
    sends_.Give(&send);
    return -failure.code;
  } else {
    AskForAnswer(send, PacketKind::kRendezvous);
    const Region* region = send.regions.data();
    for (const auto& [start, size] : buffers.segments()) {
      send.Append(RemoteSegment{reinterpret_cast<uintptr_t>(start), size, (*region++)->rkey});
    }
  }
  send.in_transport = true;
  transport_.Submit(&send);
  return 0;
}

void Sender::AskForAnswer(Send& send, PacketKind kind) {
  send.front.header.kind = kind;
  send.cookie = ++last_cookie_;
  send.Append(Request{transport_.address(), send.cookie});
  unanswered_.emplace_hint(unanswered_.end(), send.cookie, &send);
}

void Sender::AddPayload(Send& send, const Buffers& buffers) {
  if (send.front_size + buffers.size() <= Session::kMaxInline) {
    buffers.CopyTo(send.Extend(buffers.size()));
  } else if ((send.flags & FI_INJECT) != 0) {
    send.injected.resize(buffers.size());
    buffers.CopyTo(send.injected.data());
    send.payload.Assign(send.injected.data(), buffers.size());
  } else {
    send.payload = buffers;
  }
}

void Sender::Send::OnEnded(const Failure& failure) {
  in_transport = false;
  if (failure && cookie != 0) return sender->Answered(*this, failure);
  // An answer proves delivery, whatever became of the acknowledgement.
  if (failure && front.header.kind == PacketKind::kEager) outcome = failure;
  sender->FinishIfOver(*this);
}

void Sender::OnDone(const Peer& peer, const Header& header) {
  const auto found = unanswered_.find(header.tag);
  if (found == unanswered_.end() || found->second->peer != &peer) return;
  const int code = static_cast<int>(header.data);
  if (code == 0) return Answered(*found->second, {});
  Answered(*found->second,
           {FI_EIO, peer.address.ToString() + " could not take a message: " + fi_strerror(code)});
}

void Sender::OnPeerFailed(const Peer& peer, const Failure& failure) {
  for (auto next = unanswered_.begin(); next != unanswered_.end();) {
    Send& send = *next++->second;
    if (send.peer == &peer) Answered(send, failure);
  }
}

void Sender::Answered(Send& send, const Failure& failure) {
  unanswered_.erase(std::exchange(send.cookie, 0));
  send.outcome = failure;
  // The application takes its buffer back, and the receiver must not read what it puts there next.
  if (failure) registrar_.Revoke(send.regions);
  send.regions = {};
  FinishIfOver(send);
}

void Sender::FinishIfOver(Send& send) {
  if (send.in_transport || send.cookie != 0) return;
  reporter_.Complete({send.context, FI_SEND | (send.flags & (FI_MSG | FI_TAGGED))},
                     FI_ADDR_NOTAVAIL, send.outcome, (send.flags & FI_COMPLETION) != 0);
  send.outcome.code = 0;
  sends_.Give(&send);
}

}  // namespace xrcm::ofi
