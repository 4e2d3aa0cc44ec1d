#include "provider/protocol/rendezvous_reader.h"

#include <algorithm>

namespace xrcm::ofi {
namespace {

// Far below any adapter's largest message, and short enough not to hold up the other ranks that
// share the QP for long.
constexpr uint64_t kLargestRead = 8 << 20;
// The copies that answer these wait ahead of the peer's other packets to us, so they must be few.
constexpr size_t kPullsPerPeer = 16;

}  // namespace

void RendezvousReader::ReadMessage(const Message& message, const IoVector& into, Callback done) {
  Envelope envelope;
  std::memcpy(&envelope, message.body.data(), sizeof(envelope));
  Transfer& transfer = *transfers_.Take();
  transfer.owner = this;
  transfer.peer = message.peer;
  transfer.cookie = message.cookie;
  transfer.done = std::move(done);
  transfer.rest = into.Slice(0, message.size);
  transfer.received = 0;
  transfer.may_stripe = true;
  transfer.has_renewed_keys = false;
  transfer.copy_until = message.size > kEagerLimit ? 0 : SIZE_MAX;
  transfer.offer = envelope.first_piece;
  ++transfer.peer->references;
  Continue(transfer);
}

void RendezvousReader::Continue(Transfer& transfer) {
  if (transfer.rest.size() == 0) return End(transfer, {});
  if (transfer.received >= transfer.copy_until) {
    if (!RegisterNextPiece(transfer)) {
      CopyThisPiece(transfer);
    } else if (transfer.offer.size != 0) {
      return StartRead(transfer);
    }
  }
  StartPull(transfer);
}

// A piece takes many pulls, and a registration that has failed would most likely fail for each.
void RendezvousReader::CopyThisPiece(Transfer& transfer) {
  transfer.region = nullptr;
  transfer.copy_until =
      transfer.received + std::min(transfer.rest.size(), mr_cache_.largest_piece());
}

bool RendezvousReader::RegisterNextPiece(Transfer& transfer) {
  const auto [start, size] = transfer.rest.segments().front();
  const auto begin = reinterpret_cast<uintptr_t>(start);
  if (transfer.peer->is_local()) {
    transfer.registered = {begin, begin + size};
    return true;
  }
  if (transfer.region && transfer.registered.Covers({begin, begin + 1})) return true;
  // The old piece goes before the next is registered, so that only one counts against the budget.
  transfer.region = nullptr;
  // Not rounded to pages, so that the reads do not depend on where the buffer lies.
  const RailSet rails = transfer.peer->transfer_rails();
  transfer.registered = {begin, begin + std::min(size, mr_cache_.largest_piece(rails))};
  transfer.region =
      mr_cache_.TryRegisterForReceive(PageRange::Around(start, transfer.registered.size()), rails);
  return transfer.region != nullptr;
}

void RendezvousReader::StartRead(Transfer& transfer) {
  const iovec& into = transfer.rest.segments().front();
  const auto address = reinterpret_cast<uintptr_t>(into.iov_base);
  const uint64_t size = std::min(
      {into.iov_len, transfer.registered.end - address, transfer.offer.size, kLargestRead});
  transfer.local = static_cast<char*>(into.iov_base);
  transfer.size = static_cast<uint32_t>(size);
  transfer.remote_address = transfer.offer.address;
  transfer.remote_keys = transfer.offer.keys;
  transfer.peer->Submit(transfer);
}

void RendezvousReader::OnReadEnded(Transfer& transfer, const Failure& failure) {
  if (failure) [[unlikely]] {
    const bool can_copy = failure.code == FI_EIO || failure.code == FI_ENOKEY;
    if (!can_copy || transfer.peer->gone()) return End(transfer, failure);
    // The two ends have registered on different rails. The pull says which one the read takes.
    if (failure.code == FI_ENOKEY && !std::exchange(transfer.has_renewed_keys, true)) {
      transfer.region = nullptr;
      transfer.offer = {};
      return Continue(transfer);
    }
    // If the read was refused, its key has been revoked. Only the sender knows whether that was
    // because this send failed, or another one that shared the key.
    CopyThisPiece(transfer);
    return StartPull(transfer);
  }
  const size_t size = transfer.size;
  transfer.has_renewed_keys = false;
  transfer.offer.address += size;
  transfer.offer.size -= size;
  transfer.received += size;
  transfer.rest = transfer.rest.Slice(size);
  Continue(transfer);
}

void RendezvousReader::StartPull(Transfer& transfer) {
  Peer& peer = *transfer.peer;
  // The sender takes a pull to mean that its last piece is no longer needed.
  transfer.offer = {};
  if (peer.pulls == kPullsPerPeer) {
    transfer.region = nullptr;
    return peer.waiting_to_pull.PushBack(&transfer);
  }
  ++peer.pulls;
  const bool wants_copy = transfer.received < transfer.copy_until;
  pulling_.emplace(std::pair(peer.address().id, transfer.cookie), &transfer);
  peer.BeginWaitForPeer();
  Pull& pull = *pulls_.Take();
  pull.owner = this;
  pull.delays_close = false;
  pull.wakes_peer = true;
  pull.SetHeader({.tag = transfer.cookie,
                  .data = transfer.received,
                  .kind = PacketKind::kPull,
                  .flags = wants_copy ? kWantsCopy : uint16_t{0}});
  pull.AppendToHead(PullRequest{transfer.rest.size()});
  pull.AppendToHead(peer.wanted_peer_rails());
  peer.Submit(pull);
}

void RendezvousReader::Pull::OnEnded(const Failure& failure) {
  if (failure) {
    const auto found = owner->pulling_.find({channel->address().id, header().tag});
    if (found != owner->pulling_.end()) owner->End(owner->EndPull(found), failure);
  }
  owner->pulls_.Give(this);
}

RendezvousReader::Transfer& RendezvousReader::EndPull(Pulling::iterator pull) {
  Transfer& transfer = *pull->second;
  pulling_.erase(pull);
  Peer& peer = *transfer.peer;
  peer.EndWaitForPeer();
  --peer.pulls;
  if (Request* const next = peer.waiting_to_pull.PopFront())
    Continue(static_cast<Transfer&>(*next));
  return transfer;
}

void RendezvousReader::OnAnswer(Peer& peer, const Header& header, Bytes body) {
  const auto found = pulling_.find({peer.address().id, header.tag});
  if (found == pulling_.end()) return;
  Transfer& transfer = *found->second;
  if (header.kind == PacketKind::kAbort) {
    return End(EndPull(found),
               {FI_EIO, "the send of a message from " + peer.address().ToString() + " has failed"});
  }
  // A gap means that an earlier packet has failed, and a kAbort follows.
  if (header.data != transfer.received) return;
  if (header.kind == PacketKind::kOffer) {
    if (TakePart(body, transfer.offer)) Continue(EndPull(found));
    return;
  }
  // The sender could not pin it.
  if (transfer.received >= transfer.copy_until) CopyThisPiece(transfer);
  transfer.rest.Fill(body);
  transfer.received += body.size();
  transfer.rest = transfer.rest.Slice(body.size());
  if ((header.flags & kEndsBatch) != 0) Continue(EndPull(found));
}

void RendezvousReader::OnPeerFailed(Peer& peer, const Failure& failure) {
  while (Request* const waiting = peer.waiting_to_pull.PopFront()) {
    End(static_cast<Transfer&>(*waiting), failure);
  }
  const uint64_t id = peer.address().id;
  auto next = pulling_.lower_bound({id, 0});
  while (next != pulling_.end() && next->first.first == id) End(EndPull(next++), failure);
}

size_t RendezvousReader::SurveyWaits(WaitList& waits) {
  return transfers_.VisitItems([&](Transfer& transfer) {
    if (transfer.peer == nullptr) return;
    waits.Add(transfer.wait, XRCM_OPERATION_RECEIVE, transfer.peer->name(),
              transfer.received + transfer.rest.size());
  });
}

void RendezvousReader::End(Transfer& transfer, const Failure& failure) {
  transfer.wait.End();
  control_.SendAck(*transfer.peer, transfer.cookie, failure.code);
  transfer.region = nullptr;
  transfer.done(failure);
  --std::exchange(transfer.peer, nullptr)->references;
  transfers_.Give(&transfer);
}

}  // namespace xrcm::ofi
