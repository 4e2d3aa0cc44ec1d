#include "provider/protocol/message_receiver.h"

#include "provider/common/copy_bytes.h"
#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

bool IsTagged(const Header& header) { return (header.flags & kIsTagged) != 0; }
bool IsMulti(const Receive& receive) { return (receive.flags & FI_MULTI_RECV) != 0; }

bool IsAckedOnMatch(const Header& header) {
  return header.kind == PacketKind::kRendezvous || (header.flags & kAckOnMatch) != 0;
}

// Fills in `message` from what follows the header. False if the packet is malformed.
bool ParseBody(Bytes body, Message& message) {
  const PacketKind kind = message.header.kind;
  if (kind != PacketKind::kEager) {
    AckRequest request;
    if (!TakePart(body, request)) return false;
    message.cookie = request.cookie;
  }
  message.body = body;
  message.size = body.size();
  if (kind != PacketKind::kRendezvous) return true;
  Envelope envelope;
  if (!TakePart(body, envelope)) return false;
  message.size = envelope.size;
  return true;
}

// What an unexpected message counts against the budget.
size_t PayloadHeldFor(const Message& message) {
  return message.header.kind == PacketKind::kRendezvous ? 0 : message.size;
}

fi_cq_tagged_entry EntryFor(const Header& header, size_t size, void* context, void* buffer) {
  return {.op_context = context,
          .flags = FI_RECV | (IsTagged(header) ? FI_TAGGED : FI_MSG) |
                   ((header.flags & kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
          .len = size,
          .buf = buffer,
          .data = header.data,
          .tag = header.tag};
}

fi_cq_tagged_entry EntryFor(const Message& message, void* context) {
  return EntryFor(message.header, message.size, context, nullptr);
}

Failure TruncationBy(size_t overflow) {
  return {.code = overflow != 0 ? FI_ETRUNC : 0, .overflow = overflow};
}

}  // namespace

// What the application asks.

int MessageReceiver::StartReceive(Peer* source, const Operation& operation, size_t min_room) {
  const bool tagged = operation.has(FI_TAGGED);
  const Filter filter = {.source = source != nullptr ? &source->QueuesFor(tagged) : nullptr,
                         .tag = operation.tag,
                         .ignore = operation.ignore};
  if (operation.has(FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV)) {
    if (operation.has(FI_PEEK)) return PeekMessage(filter, operation);
    if (operation.has(FI_CLAIM)) return ReceiveClaimed(operation);
    if (operation.has(FI_DISCARD)) return -FI_EBADFLAGS;
    if (operation.segments.size() != 1) return -FI_EINVAL;
  }

  Matcher& matcher = MatcherFor(tagged);
  Receive* const receive = NewReceive(filter, operation);
  receive->min_room = min_room;
  matcher.receives.Add(receive);
  while (Unexpected* const unexpected = matcher.messages.Find(filter)) {
    if (!MatchMessage(receive, unexpected->message)) break;
    matcher.messages.Remove(unexpected);
    FreeUnexpected(unexpected);
    // The receive may be back in its pool by now, but the pool leaves this flag as it was.
    if (receive->closed) break;
  }
  return 0;
}

Receive* MessageReceiver::NewReceive(const Filter& filter, const Operation& operation) {
  Receive* const receive = receives_.Take();
  receive->filter = filter;
  receive->buffers.Assign(operation.segments);
  receive->context = operation.context;
  receive->flags = operation.flags;
  receive->used = 0;
  receive->closed = false;
  receive->release_error = 0;
  return receive;
}

// A peek's only result is its entry, so it gets one even without FI_COMPLETION.
int MessageReceiver::PeekMessage(const Filter& filter, const Operation& operation) {
  const bool claim = operation.has(FI_CLAIM) && !operation.has(FI_DISCARD);
  if (claim && (operation.context == nullptr || claimed_.contains(operation.context))) {
    return -FI_EINVAL;
  }
  Unexpected* const found = tagged_.messages.Find(filter);
  if (found == nullptr) {
    sink_.ReportNotice(
        {.op_context = operation.context, .flags = FI_RECV | FI_TAGGED, .tag = filter.tag},
        kNoSource, {FI_ENOMSG});
    return 0;
  }
  const Message& message = found->message;
  sink_.ReportNotice(EntryFor(message, operation.context), message.header.source, {});
  if (claim) claimed_.emplace(operation.context, found);
  if (operation.has(FI_CLAIM | FI_DISCARD)) tagged_.messages.Remove(found);
  if (operation.has(FI_DISCARD)) DiscardUnexpected(found);
  return 0;
}

int MessageReceiver::ReceiveClaimed(const Operation& operation) {
  const auto claim = claimed_.extract(operation.context);
  if (!claim) return -FI_EINVAL;
  Unexpected* const unexpected = claim.mapped();
  const Message& message = unexpected->message;
  if (operation.has(FI_DISCARD)) {
    if (operation.has(FI_COMPLETION)) {
      sink_.ReportNotice(EntryFor(message, operation.context), message.header.source, {});
    }
    DiscardUnexpected(unexpected);
  } else {
    Receive* const receive = NewReceive({}, operation);
    receive->closed = true;
    StartDelivery(receive, receive->buffers, message);
    FreeUnexpected(unexpected);
  }
  return 0;
}

bool MessageReceiver::CancelReceive(const void* context) {
  Receive* receive = tagged_.receives.FindByContext(context);
  if (receive == nullptr) receive = untagged_.receives.FindByContext(context);
  if (receive != nullptr) WithdrawReceive(receive, {FI_ECANCELED});
  return receive != nullptr;
}

void MessageReceiver::FailPostedReceives(const Failure& failure) {
  for (Matcher* matcher : {&tagged_, &untagged_}) {
    while (Receive* const receive = matcher->receives.oldest()) WithdrawReceive(receive, failure);
  }
}

void MessageReceiver::RefuseUnexpected() {
  for (Matcher* matcher : {&tagged_, &untagged_}) {
    while (Unexpected* const unexpected = matcher->messages.oldest()) {
      matcher->messages.Remove(unexpected);
      DiscardUnexpected(unexpected, FI_ESHUTDOWN);
    }
  }
}

size_t MessageReceiver::SurveyWaits(WaitList& waits) {
  tagged_.receives.SurveyWaits(waits);
  untagged_.receives.SurveyWaits(waits);
  return reader_.SurveyWaits(waits);
}

void MessageReceiver::ReleaseIdleMemory() {
  receives_.ReleaseIdleItems();
  reader_.ReleaseIdleMemory();
  budget_.ReleaseIdleMemory(/*freed_many=*/unexpected_.ReleaseIdleItems());
}

// What arrives.

void MessageReceiver::OnMessage(Peer& peer, const Header& header, Bytes body) {
  Matcher& matcher = MatcherFor(IsTagged(header));
  Receive* const receive = matcher.receives.Find(peer.QueuesFor(IsTagged(header)), header.tag);
  if (header.kind != PacketKind::kEager || receive == nullptr || IsMulti(*receive) ||
      receive->buffers.segments().size() != 1 || receive->buffers.size() < body.size()) {
    return TakeMessage(peer, header, body, receive);
  }
  // The usual small message, which decides the latency, goes straight into its buffer.
  peer.CountReceived(body.size());
  char* const buffer = receive->buffers.start();
  CopyBytes(buffer, body);
  matcher.receives.Remove(receive);
  receives_.Give(receive);
  sink_.ReportTransfer(EntryFor(header, body.size(), receive->context, buffer), header.source,
                       kSuccess, (receive->flags & FI_COMPLETION) != 0);
}

void MessageReceiver::TakeMessage(Peer& peer, const Header& header, Bytes body, Receive* receive) {
  Message message = {.peer = &peer, .header = header};
  if (!ParseBody(body, message)) [[unlikely]] {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a malformed packet\n");
    return;
  }
  peer.CountReceived(message.size);
  Matcher& matcher = MatcherFor(IsTagged(header));
  SourceQueues& source = peer.QueuesFor(IsTagged(header));
  while (receive != nullptr && !MatchMessage(receive, message)) {
    receive = matcher.receives.Find(source, header.tag);
  }
  if (receive == nullptr) KeepUnexpected(message, source, matcher);
  if (header.kind == PacketKind::kEagerAcked && !IsAckedOnMatch(header)) {
    control_.SendAck(peer, message.cookie, 0);
  }
}

// It keeps a copy, so that the rail can post its receive buffer again at once.
void MessageReceiver::KeepUnexpected(const Message& message, SourceQueues& source,
                                     Matcher& matcher) {
  Unexpected* const unexpected = unexpected_.Take();
  unexpected->storage.assign(message.body.begin(), message.body.end());
  unexpected->source = &source;
  unexpected->message = message;
  unexpected->message.body = unexpected->storage;
  matcher.messages.Add(unexpected);
  ++message.peer->references;
  if (const size_t payload = PayloadHeldFor(message)) budget_.Add(*message.peer, payload);
}

void MessageReceiver::DiscardUnexpected(Unexpected* unexpected, int code) {
  const Message& message = unexpected->message;
  if (IsAckedOnMatch(message.header)) control_.SendAck(*message.peer, message.cookie, code);
  FreeUnexpected(unexpected);
}

void MessageReceiver::FreeUnexpected(Unexpected* unexpected) {
  constexpr size_t kWorthKeeping = 256;
  budget_.Remove(PayloadHeldFor(unexpected->message));
  --unexpected->message.peer->references;
  if (unexpected->storage.capacity() > kWorthKeeping) unexpected->storage = std::vector<char>();
  unexpected_.Give(unexpected);
}

// A message and its receive.

bool MessageReceiver::MatchMessage(Receive* receive, const Message& message) {
  if (IsMulti(*receive)) return MatchToMultiReceive(receive, message);
  receive->closed = true;
  MatcherFor(IsTagged(message.header)).receives.Remove(receive);
  StartDelivery(receive, receive->buffers, message);
  return true;
}

bool MessageReceiver::MatchToMultiReceive(Receive* receive, const Message& message) {
  const size_t room = receive->buffers.size() - receive->used;
  if (message.size > room && receive->used != 0) {
    WithdrawReceive(receive, {});
    return false;
  }
  IoVector part;
  part.Assign(receive->buffers.start() + receive->used, std::min(room, message.size));
  receive->closed = room - part.size() < std::max<size_t>(receive->min_room, 1);
  if (receive->closed) MatcherFor(IsTagged(message.header)).receives.Remove(receive);
  StartDelivery(receive, part, message);
  return true;
}

void MessageReceiver::StartDelivery(Receive* receive, const IoVector& into,
                                    const Message& message) {
  fi_cq_tagged_entry entry = EntryFor(message, receive->context);
  entry.buf = receive->buffers.start() + receive->used;
  entry.len = std::min(message.size, into.size());
  receive->used += entry.len;
  ++receive->deliveries;
  const size_t overflow = message.size - entry.len;
  Peer* const peer = message.peer;
  if (message.header.kind == PacketKind::kRendezvous) {
    reader_.ReadMessage(message, into, [=, this](const Failure& failure) mutable {
      if (failure) entry.len = 0;
      FinishDelivery(receive, entry, *peer, failure ? failure : TruncationBy(overflow));
    });
    return;
  }
  into.Fill(message.body);
  if (IsAckedOnMatch(message.header)) control_.SendAck(*peer, message.cookie, 0);
  FinishDelivery(receive, entry, *peer, TruncationBy(overflow));
}

void MessageReceiver::FinishDelivery(Receive* receive, fi_cq_tagged_entry& entry, const Peer& peer,
                                     const Failure& failure) {
  const bool last = --receive->deliveries == 0 && receive->closed;
  // The last entry of a multi-receive gives its buffer back, unless an error entry will do that.
  const bool releases = last && IsMulti(*receive) && receive->release_error == 0;
  if (releases) entry.flags |= FI_MULTI_RECV;
  sink_.ReportTransfer(entry, peer.address().id, failure,
                       releases || (receive->flags & FI_COMPLETION) != 0);
  if (!last) return;
  if (receive->release_error != 0) return ReleaseMultiReceive(receive);
  receives_.Give(receive);
}

// Takes a receive out of its matcher without a message. Only a multi-receive can do so in success.
void MessageReceiver::WithdrawReceive(Receive* receive, const Failure& failure) {
  const uint64_t kind = receive->flags & (FI_MSG | FI_TAGGED);
  MatcherFor(kind == FI_TAGGED).receives.Remove(receive);
  receive->closed = true;
  if (IsMulti(*receive)) {
    receive->release_error = failure.code;
    if (receive->deliveries == 0) ReleaseMultiReceive(receive);
    return;
  }
  sink_.ReportTransfer(
      {.op_context = receive->context, .flags = FI_RECV | kind, .tag = receive->filter.tag},
      kNoSource, failure, true);
  receives_.Give(receive);
}

void MessageReceiver::ReleaseMultiReceive(Receive* receive) {
  const uint64_t flags = FI_MULTI_RECV | (receive->release_error != 0 ? FI_RECV | FI_MSG : 0);
  sink_.ReportNotice({receive->context, flags}, kNoSource, {receive->release_error});
  receives_.Give(receive);
}

}  // namespace xrcm::ofi
