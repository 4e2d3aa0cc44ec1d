#include "provider/receiver.h"

#include "provider/provider.h"

namespace xrcm::ofi {
namespace {

bool IsTagged(const Header& header) { return (header.flags & kIsTagged) != 0; }
bool IsMulti(const Receive& receive) { return (receive.flags & FI_MULTI_RECV) != 0; }

bool WaitsForMatch(const Header& header) {
  return header.kind == PacketKind::kRendezvous || (header.flags & kAnswerOnMatch) != 0;
}

// Fills in what follows the header. False if the packet is none of those in wire.h.
bool Parse(Bytes rest, Message& message) {
  const PacketKind kind = message.header.kind;
  if (kind != PacketKind::kEager) {
    Request request;
    if (kind > PacketKind::kRendezvous || rest.size() < sizeof(request)) return false;
    std::memcpy(&request, rest.data(), sizeof(request));
    if (!request.reply_to.valid() || request.reply_to.id != message.header.source) return false;
    message.peer->address = request.reply_to;
    message.cookie = request.cookie;
    rest = rest.subspan(sizeof(request));
  }
  message.body = rest;
  message.size = rest.size();
  if (kind != PacketKind::kRendezvous) return true;

  RemoteSegment segments[kMaxSegments] = {};
  if (rest.size() > sizeof(segments)) return false;
  std::memcpy(segments, rest.data(), rest.size());
  message.size = 0;
  for (const RemoteSegment& segment : segments) message.size += segment.size;
  return message.size != 0;
}

fi_cq_tagged_entry EntryFor(const Message& message, void* context) {
  const Header& header = message.header;
  return {.op_context = context,
          .flags = FI_RECV | (IsTagged(header) ? FI_TAGGED : FI_MSG) |
                   ((header.flags & kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
          .len = message.size,
          .data = header.data,
          .tag = header.tag};
}

}  // namespace

fi_addr_t Receiver::SourceOf(const Peer& peer) const {
  return sources_ != nullptr ? sources_->IndexOf(peer.address.id) : FI_ADDR_NOTAVAIL;
}

// What the application asks.

int Receiver::Start(Peer* source, const Operation& operation, size_t least_room) {
  const bool tagged = operation.has(FI_TAGGED);
  Filter filter = {.tag = operation.tag, .ignore = operation.ignore};
  if (source != nullptr) filter.source = tagged ? &source->tagged : &source->untagged;
  if (operation.has(FI_PEEK)) return Peek(filter, operation);
  if (operation.has(FI_CLAIM)) return TakeClaimed(operation);
  if (operation.has(FI_DISCARD)) return -FI_EBADFLAGS;
  if (operation.has(FI_MULTI_RECV) && operation.segments.size() != 1) return -FI_EINVAL;

  Matcher& matcher = MatcherFor(tagged);
  Receive* const receive = NewReceive(filter, operation);
  receive->least_room = least_room;
  matcher.Add(receive);
  while (Unexpected* const unexpected = matcher.FindMessage(filter)) {
    if (!Offer(receive, unexpected->message)) break;
    matcher.Remove(unexpected);
    Free(unexpected);
    if (receive->retired) break;  // It may be back in the pool, where nothing changes it.
  }
  return 0;
}

Receive* Receiver::NewReceive(const Filter& filter, const Operation& operation) {
  Receive* const receive = receives_.Take();
  receive->filter = filter;
  receive->buffers.Assign(operation.segments);
  receive->context = operation.context;
  receive->flags = operation.flags;
  receive->used = 0;
  receive->retired = false;
  receive->cut_short = 0;
  return receive;
}

// Its result is nowhere but in the entry, so it gets one even without FI_COMPLETION.
int Receiver::Peek(const Filter& filter, const Operation& operation) {
  const bool claim = operation.has(FI_CLAIM) && !operation.has(FI_DISCARD);
  if (claim && (operation.context == nullptr || claimed_.contains(operation.context))) {
    return -FI_EINVAL;
  }
  Unexpected* const found = tagged_.FindMessage(filter);
  if (found == nullptr) {
    reporter_.Tell(
        {.op_context = operation.context, .flags = FI_RECV | FI_TAGGED, .tag = filter.tag},
        FI_ADDR_NOTAVAIL, {FI_ENOMSG});
    return 0;
  }
  reporter_.Tell(EntryFor(found->message, operation.context), SourceOf(*found->message.peer), {});
  if (claim) claimed_.emplace(operation.context, found);
  if (operation.has(FI_CLAIM | FI_DISCARD)) tagged_.Remove(found);
  if (operation.has(FI_DISCARD)) Discard(found);
  return 0;
}

int Receiver::TakeClaimed(const Operation& operation) {
  const auto claim = claimed_.extract(operation.context);
  if (!claim) return -FI_EINVAL;
  Unexpected* const unexpected = claim.mapped();
  const Message& message = unexpected->message;
  if (operation.has(FI_DISCARD)) {
    if (operation.has(FI_COMPLETION)) {
      reporter_.Tell(EntryFor(message, operation.context), SourceOf(*message.peer), {});
    }
    Discard(unexpected);
  } else {
    Receive* const receive = NewReceive({}, operation);
    Land(receive, receive->buffers, message);
    Free(unexpected);
  }
  return 0;
}

bool Receiver::Cancel(const void* context) {
  Receive* receive = tagged_.FindByContext(context);
  if (receive == nullptr) receive = untagged_.FindByContext(context);
  if (receive != nullptr) Withdraw(receive, {FI_ECANCELED});
  return receive != nullptr;
}

void Receiver::FailAll(const Failure& failure) {
  for (const Matcher* matcher : {&tagged_, &untagged_}) {
    while (Receive* const receive = matcher->oldest_receive()) Withdraw(receive, failure);
  }
}

// What arrives.

void Receiver::OnMessage(Peer& peer, const Header& header, Bytes rest) {
  Message message = {.peer = &peer, .header = header};
  if (!Parse(rest, message)) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a malformed packet\n");
    return;
  }
  Matcher& matcher = MatcherFor(IsTagged(header));
  Mailbox& source = IsTagged(header) ? peer.tagged : peer.untagged;
  Receive* receive = nullptr;
  do {
    receive = matcher.FindReceive(source, header.tag);
  } while (receive != nullptr && !Offer(receive, message));
  if (receive == nullptr) Hold(message, source, matcher);
  if (header.kind == PacketKind::kAnswered && !WaitsForMatch(header)) {
    fetcher_.Answer(peer, message.cookie, 0);
  }
}

// A copy, so that the receive buffer can go back to the queue at once.
void Receiver::Hold(const Message& message, Mailbox& source, Matcher& matcher) {
  Unexpected* const unexpected = unexpected_.Take();
  unexpected->storage.assign(message.body.begin(), message.body.end());
  unexpected->source = &source;
  unexpected->message = message;
  unexpected->message.body = unexpected->storage;
  matcher.Add(unexpected);
}

void Receiver::Discard(Unexpected* unexpected) {
  const Message& message = unexpected->message;
  if (WaitsForMatch(message.header)) fetcher_.Answer(*message.peer, message.cookie, 0);
  Free(unexpected);
}

void Receiver::Free(Unexpected* unexpected) {
  constexpr size_t kWorthKeeping = 256;
  if (unexpected->storage.capacity() > kWorthKeeping) unexpected->storage = std::vector<char>();
  unexpected_.Give(unexpected);
}

// Where they meet.

bool Receiver::Offer(Receive* receive, const Message& message) {
  Matcher& matcher = MatcherFor(IsTagged(message.header));
  if (!IsMulti(*receive)) {
    receive->retired = true;
    matcher.Remove(receive);
    Land(receive, receive->buffers, message);
    return true;
  }
  const size_t room = receive->buffers.size() - receive->used;
  if (message.size > room && receive->used != 0) {
    Withdraw(receive, {});
    return false;
  }
  Buffers part;
  part.Assign(receive->buffers.start() + receive->used, std::min(room, message.size));
  receive->retired = room - part.size() < std::max<size_t>(receive->least_room, 1);
  if (receive->retired) matcher.Remove(receive);
  Land(receive, part, message);
  return true;
}

void Receiver::Land(Receive* receive, const Buffers& into, const Message& message) {
  fi_cq_tagged_entry entry = EntryFor(message, receive->context);
  entry.buf = receive->buffers.start() + receive->used;
  entry.len = std::min(message.size, into.size());
  receive->used += entry.len;
  ++receive->landing;
  const Failure truncation = {.code = entry.len < message.size ? FI_ETRUNC : 0,
                              .overflow = message.size - entry.len};
  Peer* const peer = message.peer;
  if (message.header.kind == PacketKind::kRendezvous) {
    fetcher_.Fetch(message, into, [=, this](const Failure& failure) {
      Landed(receive, entry, *peer, failure ? failure : truncation);
    });
    return;
  }
  into.Fill(message.body);
  if (WaitsForMatch(message.header)) fetcher_.Answer(*peer, message.cookie, 0);
  Landed(receive, entry, *peer, truncation);
}

void Receiver::Landed(Receive* receive, fi_cq_tagged_entry entry, const Peer& peer,
                      const Failure& failure) {
  const bool over = --receive->landing == 0 && (receive->retired || !IsMulti(*receive));
  const bool releases = over && IsMulti(*receive) && receive->cut_short == 0;
  if (releases) entry.flags |= FI_MULTI_RECV;
  if (failure && failure.code != FI_ETRUNC) entry.len = 0;
  reporter_.Complete(entry, SourceOf(peer), failure,
                     releases || (receive->flags & FI_COMPLETION) != 0);
  if (over && receive->cut_short != 0) return ReleaseMultiReceive(receive);
  if (over) receives_.Give(receive);
}

// Takes a receive out of its matcher without a message. Only a multi-receive can do so in success.
void Receiver::Withdraw(Receive* receive, const Failure& failure) {
  const uint64_t kind = receive->flags & (FI_MSG | FI_TAGGED);
  MatcherFor(kind == FI_TAGGED).Remove(receive);
  receive->retired = true;
  if (IsMulti(*receive)) {
    receive->cut_short = failure.code;
    if (receive->landing == 0) ReleaseMultiReceive(receive);
    return;
  }
  reporter_.Complete(
      {.op_context = receive->context, .flags = FI_RECV | kind, .tag = receive->filter.tag},
      FI_ADDR_NOTAVAIL, failure, true);
  receives_.Give(receive);
}

void Receiver::ReleaseMultiReceive(Receive* receive) {
  const uint64_t flags = FI_MULTI_RECV | (receive->cut_short != 0 ? FI_RECV | FI_MSG : 0);
  reporter_.Tell({receive->context, flags}, FI_ADDR_NOTAVAIL, {receive->cut_short});
  receives_.Give(receive);
}

}  // namespace xrcm::ofi
