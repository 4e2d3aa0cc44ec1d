#include "provider/protocol/rma_initiator.h"

#include <algorithm>
#include <sstream>

#include "provider/protocol/region_key.h"
#include "provider/protocol/rma_packets.h"

namespace xrcm::ofi {
namespace {

// This bounds the replies that a target holds for us. It is half a QP's depth, so that messages to
// that node still find room.
constexpr int kPiecesPerTarget = 32;
constexpr int kPiecesPerAccess = 8;
// Short enough not to hold up for long the other ranks that share the QP.
constexpr size_t kLargestDirectPiece = 8 << 20;
constexpr size_t kLearnedKeysPerTarget = 64;

bool HasPieceToIssue(const RmaAccess& access) {
  const RmaAccess::Progress& progress = access.progress;
  if (progress.outcome || progress.resume_at) return false;
  // A notice must not overtake the direct pieces, which may yet be posted again.
  if (progress.issued == access.operation.size) return progress.owes_notice && progress.pieces == 0;
  // The first piece goes alone. It may bring the keys, and with a wrong key each piece would break
  // the QP anew.
  return progress.pieces < (progress.has_done_a_piece ? kPiecesPerAccess : 1);
}

bool MayGoDirect(const RmaAccess& access) {
  const RmaOperation& operation = access.operation;
  // If the target must be told anyway, one packet is quicker than a transfer and then a notice.
  const bool is_small_and_told = access.progress.owes_notice && operation.size <= kMaxServedSize;
  return operation.has(FI_RMA) && !access.peer->is_local() && !is_small_and_told;
}

LearnedKeys& LearnedKeysOf(RmaTarget& target, uint64_t key) {
  auto& learned = target.learned_keys;
  // Nothing tells us of a region that was closed. Forgetting a live one costs one served piece.
  if (learned.size() == kLearnedKeysPerTarget && !learned.contains(key)) learned.clear();
  return learned[key];
}

// The answer may be older than a refusal, so it adds only to rkeys that are still trusted.
void TakeAnswerToKeyQuery(RmaTarget& target, const Header& header, Bytes body) {
  target.has_open_key_query = false;
  const auto found = target.learned_keys.find(header.tag & ~kKeyQueryBit);
  if (found == target.learned_keys.end() || found->second.current == RemoteKeys()) return;
  if (RemoteKeys keys; TakePart(body, keys) && keys != RemoteKeys()) found->second.current = keys;
}

void NoteFailure(RmaAccess& access, const Failure& failure) {
  if (!access.progress.outcome) access.progress.outcome = failure;
}

[[gnu::cold]] Failure ExplainRefusal(const RmaAccess& access, RmaOutcome outcome) {
  const RmaOperation& operation = access.operation;
  const char* kind = operation.has(FI_READ) ? "a read" : "a write";
  if (operation.has(FI_ATOMIC)) kind = "an atomic";
  std::ostringstream text;
  text << access.peer->address().ToString() << " refused " << kind << " of " << operation.size
       << " bytes at " << std::hex << std::showbase << operation.address << " with key "
       << operation.key << ": ";
  switch (outcome) {
    case RmaOutcome::kUnknownKey:
      return {FI_ENOKEY, text.str() + "it has no region with that key, or has closed it"};
    case RmaOutcome::kOutOfRange:
      return {FI_EACCES, text.str() + "that is outside the region"};
    case RmaOutcome::kNoRight:
      return {FI_EACCES, text.str() + "the region or its endpoint does not allow that access"};
    default:
      return {FI_EIO, text.str() + "a packet was malformed"};
  }
}

}  // namespace

void DirectPiece::OnEnded(const Failure& failure) { owner->OnPieceEnded(*this, failure); }
void ServedPiece::OnEnded(const Failure& failure) { owner->OnPacketEnded(*this, failure); }

void RmaInitiator::Start(Peer& peer, const RmaOperation& operation) {
  if (!peer.rma) peer.rma = std::make_unique<RmaTarget>();
  RmaAccess& access = *accesses_.Take();
  access.operation = operation;
  if (operation.has(FI_INJECT)) access.operation.CopyInputsTo(access.injected);
  access.peer = &peer;
  access.progress = {};
  // An operation of no bytes is nothing but its notice.
  access.progress.owes_notice = !options_.has_provider_keys || operation.size == 0 ||
                                RegionKey::Of(operation.key).is_counted ||
                                operation.has(FI_REMOTE_CQ_DATA);
  ++peer.open_accesses;
  // Only the initiator counts it, since the target's CPU never learns of a direct piece.
  peer.CountSent(operation.source.size() + operation.compare.size());
  peer.traffic().bytes_received += operation.result.size();
  silent_operations_ += operation.has(FI_COMPLETION) ? 0 : 1;
  Advance(access);
  IssuePieces(*peer.rma);
}

// Keys.

RemoteKeys RmaInitiator::FindKeys(const RmaAccess& access) const {
  if (!options_.has_provider_keys || !MayGoDirect(access)) return {};
  const auto& learned = access.peer->rma->learned_keys;
  const auto found = learned.find(access.operation.key);
  if (found != learned.end()) return found->second.current;
  return RegionKey::Of(access.operation.key).KeysAt(access.peer->address());
}

void RmaInitiator::LearnKeys(RmaAccess& access, const RemoteKeys& keys) {
  if (keys == RemoteKeys()) return;
  LearnedKeys& learned = LearnedKeysOf(*access.peer->rma, access.operation.key);
  const bool has_failed = keys == access.progress.failed_keys;
  if (has_failed && access.progress.was_refused) learned = {.useless = keys};
  if (!has_failed && keys != learned.useless) access.progress.keys = learned.current = keys;
}

// A key has room for one rail's rkey, and stripes need the others. The access does not wait for
// them, since its target may be stopped. Such a target soon runs out of receive buffers, and a
// packet would then hold up the direct pieces. So it gets one query at a time.
void RmaInitiator::QueryKeysOnce(const RmaAccess& access) {
  const RmaOperation& operation = access.operation;
  RmaTarget& target = *access.peer->rma;
  if (target.has_open_key_query || target.learned_keys.contains(operation.key)) return;
  target.has_open_key_query = true;
  LearnedKeysOf(target, operation.key).current = access.progress.keys;
  RmaRequest query{};
  query.key = operation.key;
  query.address = operation.address;
  query.total_size = operation.size;
  query.wants_result = operation.has(FI_READ);
  control_.SendKeyQuery(*access.peer, query);
}

// Each refusal breaks the QP to the target's whole node. So the pieces with that key which were
// behind the refused one lose their rkeys: the channel then ends them, and does not post them
// again.
void RmaInitiator::DistrustKey(RmaTarget& target, uint64_t key) {
  LearnedKeysOf(target, key).current = {};
  for (DirectPiece* piece = target.direct_pieces.front(); piece != nullptr;
       piece = piece->target_link.next) {
    if (piece->access->operation.key == key) piece->remote_keys = {};
  }
}

// Issuing pieces. Those of one target leave in the order of its queue, and each atomic is one
// packet. So atomics are applied in the order of their calls.

void RmaInitiator::IssuePieces(RmaTarget& target) {
  while (target.pieces < kPiecesPerTarget && !target.queued.empty()) {
    RmaAccess& access = *target.queued.PopFront();
    RmaAccess::Progress& progress = access.progress;
    progress.is_queued = false;
    if (HasPieceToIssue(access)) {
      if (!std::exchange(progress.has_started, true)) progress.keys = FindKeys(access);
      ++target.pieces;
      ++progress.pieces;
      if (progress.keys != RemoteKeys() && progress.issued != access.operation.size) {
        IssueDirectPiece(access);
      } else {
        IssueServedPiece(access);
      }
    }
    Advance(access);
  }
}

void RmaInitiator::IssueDirectPiece(RmaAccess& access) {
  const RmaOperation& operation = access.operation;
  RmaAccess::Progress& progress = access.progress;
  const bool reads = operation.has(FI_READ);
  const IoVector rest = (reads ? operation.result : operation.source).Slice(progress.issued);
  const RailSet rails = access.peer->transfer_rails();
  size_t size = std::min(
      {rest.segments().front().iov_len, mr_cache_.largest_piece(rails), kLargestDirectPiece});
  DirectPiece& piece = *direct_pieces_.Take();
  if (size > kMaxBouncedSize && progress.issued >= progress.bounce_until) {
    piece.region = mr_cache_.TryRegister(PageRange::Around(rest.start(), size),
                                         reads ? Access::kLocalWrite : Access::kLocalRead,
                                         MrCache::Hold::kForTransfer, rails);
    if (!piece.region) progress.bounce_until = progress.issued + size;
  }
  if (!piece.region) size = std::min(size, kMaxBouncedSize);
  piece.owner = this;
  piece.access = &access;
  piece.offset = progress.issued;
  piece.type = reads ? Request::Type::kRead : Request::Type::kWrite;
  piece.may_stripe = true;
  piece.local = rest.start();
  piece.size = static_cast<uint32_t>(size);
  piece.remote_address =
      operation.address + piece.offset + RegionKey::Of(operation.key).remote_offset();
  piece.remote_keys = progress.keys;
  progress.issued += size;
  if (access.peer->WouldStripe(size)) QueryKeysOnce(access);
  access.peer->rma->direct_pieces.PushBack(&piece);
  access.peer->Submit(piece);
}

void RmaInitiator::IssueServedPiece(RmaAccess& access) {
  const RmaOperation& operation = access.operation;
  RmaAccess::Progress& progress = access.progress;
  ServedPiece& piece = *served_pieces_.Take();
  piece.owner = this;
  piece.access = &access;
  piece.offset = progress.issued;
  piece.size = std::min(operation.size - piece.offset, kMaxServedSize);
  progress.issued += piece.size;

  uint16_t flags = 0;
  if (options_.has_provider_keys && MayGoDirect(access)) flags |= kAsksForKeys;
  // The last piece is the notice too. Packets keep their order, and no direct piece is under way.
  if (progress.issued == operation.size) {
    flags |= kEndsBatch | (operation.has(FI_REMOTE_CQ_DATA) ? kHasData : 0);
    progress.owes_notice = false;
  }
  piece.SetHeader({.tag = ++last_cookie_,
                   .data = operation.data,
                   .kind = PacketKind::kRmaRequest,
                   .flags = flags});
  piece.AppendToHead(RmaRequest{.key = operation.key,
                                .address = operation.address,
                                .total_size = operation.size,
                                .offset = piece.offset,
                                .size = static_cast<uint32_t>(piece.size),
                                .wants_result = operation.has(FI_READ),
                                .is_atomic = operation.has(FI_ATOMIC),
                                .datatype = static_cast<uint8_t>(operation.atomic.datatype),
                                .op = static_cast<uint8_t>(operation.atomic.op)});
  piece.tail = operation.source.Slice(piece.offset, piece.size);
  if (operation.compare.size() != 0) {
    RmaOperation(operation).CopyInputsTo(piece.inputs);
    piece.tail.Assign(piece.inputs.data(), piece.inputs.size());
  }
  if (piece.head().size() + piece.tail.size() <= kMaxInlineSize) {
    piece.tail.CopyTo(piece.ExtendHead(piece.tail.size()));
    piece.tail.Clear();
  }
  piece.wakes_peer = piece.in_channel = piece.awaits_reply = true;
  access.peer->rma->awaiting_reply.PushBack(&piece);
  access.peer->BeginWaitForPeer();
  access.peer->Submit(piece);
}

// The ends of pieces.

void RmaInitiator::OnPieceEnded(DirectPiece& piece, const Failure& failure) {
  RmaAccess& access = *piece.access;
  RmaAccess::Progress& progress = access.progress;
  access.peer->rma->direct_pieces.Remove(&piece);
  if (!failure) [[likely]] {
    progress.has_done_a_piece = true;
  } else if ((failure.code == FI_EIO || failure.code == FI_ENOKEY) && !access.peer->gone()) {
    // The adapter has refused it, or has no key for this rail. The target's CPU either says what is
    // wrong, or does the work and sends the right keys.
    progress.resume_at = std::min(progress.resume_at.value_or(SIZE_MAX), piece.offset);
    if (piece.remote_keys != RemoteKeys()) {
      progress.failed_keys = piece.remote_keys;
      progress.was_refused = failure.code == FI_EIO;
    }
    if (failure.code == FI_EIO) DistrustKey(*access.peer->rma, access.operation.key);
  } else {
    NoteFailure(access, failure);
  }
  piece.region = nullptr;
  direct_pieces_.Give(&piece);
  EndPiece(access);
}

void RmaInitiator::OnPacketEnded(ServedPiece& piece, const Failure& failure) {
  // If the reply has come, the packet did arrive, whatever the rail says of it.
  if (failure && piece.awaits_reply) [[unlikely]]
    StopAwaitingReply(piece, failure);
  piece.in_channel = false;
  EndIfDone(piece);
}

void RmaInitiator::OnReply(Peer& peer, const Header& header, Bytes body) {
  if (!peer.rma) return;
  if ((header.tag & kKeyQueryBit) != 0) return TakeAnswerToKeyQuery(*peer.rma, header, body);
  ServedPiece* piece = peer.rma->awaiting_reply.front();
  while (piece != nullptr && piece->header().tag != header.tag) piece = piece->reply_link.next;
  if (piece == nullptr) return;

  RmaAccess& access = *piece->access;
  const IoVector into = access.operation.result.Slice(piece->offset, piece->size);
  auto outcome = static_cast<RmaOutcome>(header.data);
  if (RemoteKeys keys; (header.flags & kAsksForKeys) != 0 && TakePart(body, keys)) {
    LearnKeys(access, keys);
  }
  if (outcome == RmaOutcome::kDone && body.size() != into.size()) outcome = RmaOutcome::kMalformed;
  if (outcome == RmaOutcome::kDone) [[likely]] {
    into.Fill(body);
    access.progress.has_done_a_piece = true;
    StopAwaitingReply(*piece, {});
  } else {
    StopAwaitingReply(*piece, ExplainRefusal(access, outcome));
  }
  EndIfDone(*piece);
}

void RmaInitiator::OnPeerFailed(Peer& peer, const Failure& failure) {
  if (!peer.rma) return;
  if (peer.gone()) peer.rma->has_open_key_query = false;
  while (RmaAccess* const access = peer.rma->queued.PopFront()) {
    access->progress.is_queued = false;
    NoteFailure(*access, failure);
    Advance(*access);
  }
  while (ServedPiece* const piece = peer.rma->awaiting_reply.front()) {
    StopAwaitingReply(*piece, failure);
    EndIfDone(*piece);
  }
}

void RmaInitiator::StopAwaitingReply(ServedPiece& piece, const Failure& failure) {
  Peer& peer = *piece.access->peer;
  peer.rma->awaiting_reply.Remove(&piece);
  peer.EndWaitForPeer();
  piece.awaits_reply = false;
  if (failure) NoteFailure(*piece.access, failure);
}

void RmaInitiator::EndIfDone(ServedPiece& piece) {
  if (piece.in_channel || piece.awaits_reply) return;
  served_pieces_.Give(&piece);
  EndPiece(*piece.access);
}

void RmaInitiator::EndPiece(RmaAccess& access) {
  Peer& peer = *access.peer;
  --peer.rma->pieces;
  --access.progress.pieces;
  Advance(access);
  // OnPeerFailed then ends what is queued. A new piece would wait for another timeout.
  if (!peer.is_failing_backlog()) IssuePieces(*peer.rma);
}

// The ends of operations.

void RmaInitiator::Advance(RmaAccess& access) {
  RmaAccess::Progress& progress = access.progress;
  if (progress.resume_at && progress.pieces == 0) {
    progress.issued = *std::exchange(progress.resume_at, std::nullopt);
    progress.keys = {};
    progress.has_done_a_piece = false;
  }
  if (progress.is_queued) return;
  if (HasPieceToIssue(access)) {
    progress.is_queued = true;
    return access.peer->rma->queued.PushBack(&access);
  }
  if (progress.pieces != 0) return;
  access.wait.End();
  --access.peer->open_accesses;
  silent_operations_ -= access.operation.has(FI_COMPLETION) ? 0 : 1;
  ReportEnd(access.operation, progress.outcome);
  accesses_.Give(&access);
}

void RmaInitiator::ReportEnd(const RmaOperation& operation, const Failure& failure) const {
  const uint64_t flags = operation.flags & (FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE);
  options_.sink->ReportTransfer({operation.context, flags}, kNoSource, failure,
                                operation.has(FI_COMPLETION));
}

size_t RmaInitiator::SurveyWaits(WaitList& waits) {
  return accesses_.VisitItems([&](RmaAccess& access) {
    if (access.progress.pieces == 0 && !access.progress.is_queued) return;
    const RmaOperation& operation = access.operation;
    xrcm_operation kind = operation.has(FI_READ) ? XRCM_OPERATION_READ : XRCM_OPERATION_WRITE;
    if (operation.has(FI_ATOMIC)) kind = XRCM_OPERATION_ATOMIC;
    waits.Add(access.wait, kind, access.peer->name(), operation.size);
  });
}

void RmaInitiator::ReleaseIdleMemory() {
  accesses_.ReleaseIdleItems();
  direct_pieces_.ReleaseIdleItems();
  served_pieces_.ReleaseIdleItems();
}

}  // namespace xrcm::ofi
