#include "provider/messenger.h"

#include "provider/provider.h"
#include "provider/wait.h"

namespace xrcm::ofi {

Messenger::Messenger(std::unique_ptr<Session> session, const Setup& setup)
    : setup_(setup),
      session_(std::move(session)),
      registrar_(xrcm_pd(session_->domain())),
      transport_(*session_, *this),
      sender_(transport_, registrar_, setup.sent),
      receiver_(transport_, registrar_, setup.received,
                (setup.caps & FI_SOURCE) != 0 ? &setup.addresses : nullptr) {
  const int event_fd = xrcm_event_fd(session_->domain());
  if (event_fd < 0) throw std::system_error(EMFILE, std::generic_category());
  attendant_.emplace(setup.domain, event_fd, [this] { return Attend(); });
}

Messenger::~Messenger() {
  attendant_.reset();
  closing_ = true;
  const bool flushed = WaitUntil(static_cast<int>(settings().timeout_ms), [this] {
    const std::lock_guard lock(setup_.domain);
    return !transport_.has_unfinished() || Attend() == Attendant::Next::kNever ||
           transport_.broken();
  });
  if (!flushed) FI_WARN(&provider, FI_LOG_EP_CTRL, "closing with sends that have not arrived\n");
  session_->StopTraffic();
}

// A step that ran out of memory half-way may have lost a message, so no other follows it.
template <typename Body>
int Messenger::Run(const Body& body) {
  if (out_of_memory_) return -FI_ENOMEM;
  try {
    const int result = body();
    if (transport_.needs_progress() && !closing_) attendant_->Alert();
    return result;
  } catch (const std::bad_alloc&) {
    FI_WARN(&provider, FI_LOG_EP_DATA, "the endpoint has failed: out of memory\n");
    out_of_memory_ = true;
    return -FI_ENOMEM;
  }
}

Peer* Messenger::PeerAt(fi_addr_t index) {
  const Address* const address = setup_.addresses.Find(index);
  return address != nullptr ? &transport_.PeerAt(*address) : nullptr;
}

int Messenger::Send(const Operation& operation) {
  return Run([&] {
    if (transport_.broken()) return -transport_.broken().code;
    Peer* const peer = PeerAt(operation.peer);
    if (peer == nullptr) return -FI_EINVAL;
    if (peer->backlog_size >= setup_.backlog_limit) {
      Advance();
      return -FI_EAGAIN;
    }
    return sender_.Start(*peer, operation);
  });
}

int Messenger::Receive(const Operation& operation, size_t least_room) {
  return Run([&] {
    if (transport_.broken()) return -transport_.broken().code;
    const bool claimed = operation.has(FI_CLAIM) && !operation.has(FI_PEEK);
    Peer* source = nullptr;
    if ((setup_.caps & FI_DIRECTED_RECV) != 0 && operation.peer != FI_ADDR_UNSPEC && !claimed) {
      source = PeerAt(operation.peer);
      if (source == nullptr) return -FI_EINVAL;
    }
    return receiver_.Start(source, operation, least_room);
  });
}

// An operation that is past cancelling completes in its own time, which is no error.
int Messenger::Cancel(const void* context) {
  if (context == nullptr) return -FI_EINVAL;
  return Run([&] {
    if (!receiver_.Cancel(context)) transport_.Cancel(context);
    return 0;
  });
}

bool Messenger::Advance() {
  const bool busy = transport_.Progress();
  if (!busy) registrar_.DropStale();
  return busy;
}

int Messenger::Progress() {
  return Run([&] {
    Advance();
    return -transport_.broken().code;
  });
}

Attendant::Next Messenger::Attend() {
  bool busy = false;
  const int result = Run([&] {
    transport_.TakeEvents();
    busy = Advance();
    return 0;
  });
  if (result != 0) return Attendant::Next::kNever;
  if (busy) return Attendant::Next::kAtOnce;
  return transport_.needs_progress() ? Attendant::Next::kSoon : Attendant::Next::kOnEvent;
}

void Messenger::OnPacket(Peer& peer, const Header& header, Bytes rest) {
  if (header.kind == PacketKind::kDone) {
    sender_.OnDone(peer, header);
  } else if (!closing_) {
    receiver_.OnMessage(peer, header, rest);
  }
}

void Messenger::OnPeerFailed(Peer& peer, const Failure& failure) {
  sender_.OnPeerFailed(peer, failure);
}

void Messenger::OnBroken(const Failure& failure) { receiver_.FailAll(failure); }

}  // namespace xrcm::ofi
