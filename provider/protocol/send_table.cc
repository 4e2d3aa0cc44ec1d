#include "provider/protocol/send_table.h"

namespace xrcm::ofi {
namespace {

bool IsKeptInject(Send& send) {
  return send.header().kind == PacketKind::kRendezvous && (send.flags & FI_INJECT) != 0;
}

bool IsOpen(const Send& send) { return send.packets_in_channel != 0 || send.cookie != 0; }

}  // namespace

void Send::OnEnded(const Failure& failure) { owner->OnPacketEnded(*this, failure); }

Send& SendTable::Add(void* context, uint64_t flags) {
  Send& send = *sends_.Take();
  send.owner = this;
  send.context = context;
  send.flags = flags;
  return send;
}

void SendTable::AwaitAck(Send& send, Peer& peer) {
  if (send.cookie != 0) return;
  awaiting_ack_.emplace_hint(awaiting_ack_.end(), ++last_cookie_, &send);
  send.cookie = last_cookie_;
  send.peer = &peer;
  send.was_pulled = false;
  ++peer.unacked_sends;
  peer.BeginWaitForPeer();
}

void SendTable::KeepPayload(Send& send, Peer& peer, const IoVector& payload) {
  AwaitAck(send, peer);
  send.payload = payload;
  send.header().kind = PacketKind::kRendezvous;
  if (IsKeptInject(send)) ++kept_injects_;
}

Send* SendTable::Find(const Peer& peer, uint64_t cookie) const {
  const auto found = awaiting_ack_.find(cookie);
  return found != awaiting_ack_.end() && found->second->peer == &peer ? found->second : nullptr;
}

void SendTable::OnPacketEnded(Send& send, const Failure& failure) {
  --send.packets_in_channel;
  if (failure) [[unlikely]] {
    if (send.cookie != 0) return GiveUpOnAck(send, failure);
    // If an ack has come, the packet did arrive, whatever the rail says of it.
    if (send.header().kind == PacketKind::kEager) send.outcome = failure;
  }
  CompleteIfDone(send);
}

void SendTable::OnAck(const Peer& peer, const Header& header) {
  Send* const send = Find(peer, header.tag);
  if (send == nullptr) return;
  const int code = static_cast<int>(header.data);
  if (code == 0) return EndWaitForAck(*send, {});
  EndWaitForAck(*send, {FI_EIO, peer.address().ToString() +
                                    " could not take a message: " + fi_strerror(code)});
}

void SendTable::OnPeerFailed(const Peer& peer, const Failure& failure) {
  for (auto next = awaiting_ack_.begin(); peer.unacked_sends != 0;) {
    Send& send = *next++->second;
    if (send.peer == &peer) GiveUpOnAck(send, failure);
  }
}

// The receiver may still try to read, and must not get what the application puts there next. Other
// sends may share the key. Their receivers' reads are then refused too, and they ask for a copy.
void SendTable::GiveUpOnAck(Send& send, const Failure& failure) {
  if (send.offered && send.was_posted) mr_cache_.Revoke(send.offered);
  // A receiver that has not pulled yet is told when it does.
  if (send.was_pulled) control_.SendAbort(*send.peer, send.cookie);
  EndWaitForAck(send, failure);
}

void SendTable::EndWaitForAck(Send& send, const Failure& failure) {
  awaiting_ack_.erase(std::exchange(send.cookie, 0));
  send.peer->EndWaitForPeer();
  --send.peer->unacked_sends;
  if (IsKeptInject(send)) --kept_injects_;
  send.outcome = failure;
  send.offered = nullptr;
  CompleteIfDone(send);
}

size_t SendTable::SurveyWaits(WaitList& waits) {
  return sends_.VisitItems([&](Send& send) {
    if (!IsOpen(send)) return;
    waits.Add(send.wait, XRCM_OPERATION_SEND, static_cast<Peer*>(send.channel)->name(), send.size);
  });
}

void SendTable::CompleteIfDone(Send& send) {
  if (IsOpen(send)) return;
  send.wait.End();
  --static_cast<Peer*>(send.channel)->open_sends;
  sink_.ReportTransfer({send.context, FI_SEND | (send.flags & (FI_MSG | FI_TAGGED))}, kNoSource,
                       send.outcome, (send.flags & FI_COMPLETION) != 0);
  send.outcome.code = 0;
  sends_.Give(&send);
}

}  // namespace xrcm::ofi
