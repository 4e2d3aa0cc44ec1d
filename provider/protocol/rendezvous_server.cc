#include "provider/protocol/rendezvous_server.h"

#include <algorithm>

namespace xrcm::ofi {
namespace {

// What one pull may bring as copies. It is a small part of the receiver's buffers.
constexpr size_t kCopiedPerPull = 16 * kEagerLimit;

}  // namespace

void RendezvousServer::MakeEnvelope(Send& send, Peer& peer, IoVector payload) {
  sends_.KeepPayload(send, peer, payload);
  send.SetHeader(Header(send.header()));
  send.wakes_peer = false;
  send.AppendToHead(AckRequest{send.cookie});
  send.AppendToHead(
      Envelope{payload.size(), OfferPiece(send, payload, MrCache::Hold::kUntilMatched)});
}

RemoteSegment RendezvousServer::OfferPiece(Send& send, const IoVector& rest, MrCache::Hold hold) {
  // A small payload is here only because its receiver throttles us. A copy is quicker for that.
  if (send.payload.size() <= kEagerLimit) return {};
  const auto start = reinterpret_cast<uintptr_t>(rest.start());
  if (send.peer->is_local()) return {start, rest.segments().front().iov_len};
  const RailSet rails = send.peer->offered_rails();
  const size_t size = std::min(rest.segments().front().iov_len, mr_cache_.largest_piece(rails));
  send.offered = mr_cache_.TryRegister(PageRange::Around(rest.start(), size), Access::kRemoteRead,
                                       hold, rails);
  if (!send.offered) return {};
  return {start + send.offered->remote_offset, size, send.offered->rkeys};
}

void RendezvousServer::OnPull(Peer& peer, const Header& header, Bytes body) {
  Send* const send = sends_.Find(peer, header.tag);
  PullRequest request{};
  const bool valid = send != nullptr && send->header().kind == PacketKind::kRendezvous &&
                     TakePart(body, request) && request.size != 0 &&
                     header.data < send->payload.size();
  if (!valid) return control_.SendAbort(peer, header.tag);

  send->was_pulled = true;
  if (RailSet rails = 0; TakePart(body, rails) && rails != 0) peer.NoteRailsReadByPeer(rails);
  // The receiver has finished with the last piece.
  send->offered = nullptr;
  const IoVector rest = send->payload.Slice(header.data, request.size);
  const RemoteSegment piece = (header.flags & kWantsCopy) != 0
                                  ? RemoteSegment{}
                                  : OfferPiece(*send, rest, MrCache::Hold::kForTransfer);
  if (piece.size == 0) return SendCopies(*send, header.data, rest);
  Answer& offer = NewAnswer(*send, PacketKind::kOffer, header.data, 0);
  offer.AppendToHead(piece);
  peer.Submit(offer);
}

void RendezvousServer::SendCopies(Send& send, size_t offset, const IoVector& rest) {
  const size_t batch = std::min({rest.size(), kCopiedPerPull, mr_cache_.largest_piece()});
  for (size_t done = 0; done < batch; done += kEagerLimit) {
    const bool last = batch - done <= kEagerLimit;
    Answer& data = NewAnswer(send, PacketKind::kData, offset + done, last ? kEndsBatch : 0);
    data.tail = rest.Slice(done, last ? batch - done : kEagerLimit);
    send.peer->Submit(data);
  }
}

RendezvousServer::Answer& RendezvousServer::NewAnswer(Send& send, PacketKind kind, size_t offset,
                                                      uint16_t flags) {
  Answer& answer = *answers_.Take();
  answer.owner = this;
  answer.send = &send;
  answer.wakes_peer = kind == PacketKind::kOffer || flags == kEndsBatch;
  answer.SetHeader({.tag = send.cookie, .data = offset, .kind = kind, .flags = flags});
  ++send.packets_in_channel;
  return answer;
}

void RendezvousServer::Answer::OnEnded(const Failure& failure) {
  owner->sends_.OnPacketEnded(*send, failure);
  owner->answers_.Give(this);
}

}  // namespace xrcm::ofi
