#include "provider/channel/channel.h"

#include <algorithm>

#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

// Between attempts to connect while a link is down.
constexpr std::chrono::milliseconds kReconnectPause(100);
// The pause after a failure, when only acks, aborts or throttles wait to be sent again.
constexpr std::chrono::seconds kPauseAfterFailure(1);
constexpr std::chrono::seconds kTickWhileWatchStarts(1);

// How long a peer that owes an answer may be silent before it is probed.
std::chrono::milliseconds ProbeInterval(const ChannelOptions& options) {
  return std::clamp(options.timeout / 4, kTickWhileSending, std::chrono::milliseconds(5000));
}

}  // namespace

Channel::Channel(ChannelContext& context, uint64_t peer_id)
    : context_(context),
      address_{.id = peer_id},
      local_rail_(context.options.local_rail),
      rail_(context.options.rails.front()) {}

void Channel::SetAddress(const Address& address) {
  address_ = address;
  if (local_rail_ != nullptr && address.node_name() == local_rail_->address().node_name()) {
    rail_ = local_rail_;
  }
}

// Posting.

template <typename T>
void Channel::PostOrQueue(T& request) {
  request.channel = this;
  request.was_posted = false;
  context_.requests_delaying_close += request.delays_close ? 1 : 0;
  if (connected_ && !waiting_ && Post(request) == RailStatus::kOk) [[likely]]
    return;
  backlog_.Add(request);
  StartWaiting();
}

void Channel::Submit(PacketRequest& packet) { PostOrQueue(packet); }
void Channel::Submit(TransferRequest& transfer) { PostOrQueue(transfer); }

bool Channel::TryDeliver(Header header, Bytes body) {
  if (!is_local() || !connected_ || waiting_) return false;
  header.source = context_.introduction.header.source;
  header.sequence = last_sequence_ + 1;
  using HeaderBytes = std::span<const char, sizeof(header)>;
  const HeaderBytes bytes(reinterpret_cast<const char*>(&header), sizeof(header));
  if (!rail_->TryDeliver(route_, bytes, body)) return false;
  ++last_sequence_;
  return true;
}

// A packet gets its number when it is first posted, and keeps it. So an ack can pass the messages
// that wait, and a cancelled message leaves no gap.
RailStatus Channel::Post(PacketRequest& packet) {
  if (!packet.was_posted) {
    packet.header().source = context_.introduction.header.source;
    packet.header().sequence = last_sequence_ + 1;
  }
  const RailStatus status = rail_->PostSend(route_, packet.head(), packet.tail, packet);
  if (status != RailStatus::kOk) return status;
  if (!std::exchange(packet.was_posted, true)) ++last_sequence_;
  NotePosted();
  return status;
}

std::optional<Extent> Channel::ExtentOnRail(const TransferRequest& transfer) const {
  Extent extent = {transfer.local, transfer.remote_address, transfer.size};
  if (is_local()) return extent;
  const std::optional<uint32_t> rkey = transfer.remote_keys.On({});
  if (!rkey || (!transfer.region && transfer.size > kMaxBouncedSize)) return std::nullopt;
  extent.rkey = *rkey;
  if (transfer.region) extent.lkey = transfer.region->lkeys.On({});
  return extent;
}

// One that lacks a key joins the backlog, and is ended from there.
RailStatus Channel::Post(TransferRequest& transfer) {
  const std::optional<Extent> extent = ExtentOnRail(transfer);
  if (!extent) return RailStatus::kBusy;
  const RailStatus status = transfer.type == Request::Type::kWrite
                                ? rail_->PostWrite(route_, *extent, transfer)
                                : rail_->PostRead(route_, *extent, transfer);
  if (status == RailStatus::kOk) NotePosted();
  return status;
}

RailStatus Channel::PostIfDue(OwnRequest& request) {
  if (!request.due) return RailStatus::kOk;
  if (!may_post()) return RailStatus::kBusy;
  const Bytes introduction(reinterpret_cast<const char*>(&context_.introduction),
                           sizeof(Introduction));
  const RailStatus status = &request == &probe_
                                ? rail_->PostProbe(route_, request)
                                : rail_->PostSend(route_, introduction, {}, request);
  if (status != RailStatus::kOk) return status;
  request.due = false;
  NotePosted();
  return status;
}

void Channel::NotePosted() {
  ++in_flight_;
  if (!posted_since_tick_) [[unlikely]] {
    posted_since_tick_ = true;
    RequestTicks(kTickWhileSending);
  }
}

void Channel::PostBacklog() {
  if (failure_unreported_) return;
  // What is still in flight may come back too, and must be posted again ahead of the backlog.
  if (in_flight_ != 0 && (backlog_.has_new_returns() || rail_failed_)) return;
  if (paused_until_ && context_.options.clock() < *paused_until_) return;
  paused_until_.reset();
  if (rail_failed_) MoveToNextRail();
  HandleRefusal(ConnectAndPost());
}

RailStatus Channel::ConnectAndPost() {
  if (!connected_ && (reconnecting_ || probe_.due || !backlog_.empty())) {
    RailStatus status = rail_->Connect(address_, route_);
    if (status == RailStatus::kFailed && is_local()) {
      Disconnect();
      rail_ = context_.options.rails.front();
      status = rail_->Connect(address_, route_);
    }
    if (status != RailStatus::kOk) return status;
    connected_ = true;
    reconnecting_ = false;
    // On each rail anew, since the receiver may poll this one first.
    introduction_.due = true;
  }
  for (OwnRequest* const request : {&probe_, &introduction_}) {
    if (const RailStatus status = PostIfDue(*request); status != RailStatus::kOk) return status;
  }
  while (Request* const request = backlog_.front()) {
    if (!may_post()) return RailStatus::kBusy;
    const bool is_packet = request->type == Request::Type::kPacket;
    if (!is_packet && !ExtentOnRail(static_cast<TransferRequest&>(*request))) {
      EndRequest(backlog_.PopFront(), {FI_ENOKEY});
      continue;
    }
    const RailStatus status = is_packet ? Post(static_cast<PacketRequest&>(*request))
                                        : Post(static_cast<TransferRequest&>(*request));
    if (status != RailStatus::kOk) return status;
    backlog_.PopFront();
  }
  return RailStatus::kOk;
}

bool Channel::CancelMessage(const void* context) {
  Request* const message = backlog_.RemoveMessage(context);
  if (message != nullptr) EndRequest(*message, {FI_ECANCELED});
  return message != nullptr;
}

void Channel::StartWaiting() {
  // A request to a peer that is gone fails in the same way as those that were there when it went.
  if (gone_) failure_unreported_ = true;
  if (!std::exchange(waiting_, true)) context_.waiting.PushBack(this);
}

void Channel::StopWaitingIfIdle() {
  if (!backlog_.empty() || failure_unreported_ || reconnecting_ || rail_failed_) return;
  if (introduction_.due || probe_.due) return;
  // Off the list, it would post without limit.
  if (stall_guard_.holds_back() && in_flight_ != 0) return;
  StopHoldingBack();
  refused_since_.reset();
  // With nothing left to deliver, nothing else would stop the timeout.
  if (in_flight_ == 0 && awaited_answers_ == 0) trouble_.reset();
  context_.waiting.Remove(this);
  waiting_ = false;
}

// Ticks.

void Channel::RequestTicks(std::chrono::milliseconds period) {
  if (!std::exchange(ticking_, true)) context_.ticking.PushBack(this);
  context_.tick_period = std::min(context_.tick_period, period);
}

void Channel::RequestProbeTicks() { RequestTicks(ProbeInterval(context_.options)); }

void Channel::StopTicks() {
  if (std::exchange(ticking_, false)) context_.ticking.Remove(this);
}

void Channel::Tick(TimePoint now) {
  if (watch_.is_starting()) AdvanceWatch();
  if (in_flight_ != 0) CutIfStalled(now);
  if (std::exchange(posted_since_tick_, false) || in_flight_ != 0) {
    quiet_since_ = now;
    return RequestTicks(kTickWhileSending);
  }
  if (awaited_answers_ == 0) {
    if (!watch_.is_starting()) StopTicks();
    return;
  }
  RequestProbeTicks();
  if (!waiting_ && now - quiet_since_ >= ProbeInterval(context_.options)) {
    probe_.due = true;
    StartWaiting();
  }
}

// The watch starts at a tick, because most channels have connected by then and need none.
void Channel::WatchPeer() {
  if (gone_ || connected_ || address_.is_service_name()) return;
  watch_.Start();
  if (watch_.is_starting()) RequestTicks(kTickWhileWatchStarts);
}

void Channel::AdvanceWatch() {
  Rail& rail = *context_.options.rails.front();
  if (gone_ || connected_) return watch_.Stop(rail);
  if (watch_.Advance(rail, address_)) MarkGone();
  if (watch_.is_starting()) RequestTicks(kTickWhileWatchStarts);
}

// Stalls.

// A cut costs a new connection, so a stall that delays nobody else is left to end by itself.
void Channel::CutIfStalled(TimePoint now) {
  const Blocking blocking = rail_->FindBlocking(route_);
  if (blocking == Blocking::kNothing) return stall_guard_.NoteMovement();
  if (!stall_guard_.CountTickAtHead()) return;
  if (blocking != Blocking::kOtherRoutes && !DelaysOtherBacklog()) return;
  if (!rail_->Cut(route_)) return;
  FI_INFO(&provider, FI_LOG_EP_DATA, "%s takes no packets, and is held back\n",
          address_.ToString().c_str());
  paused_until_ = now + stall_guard_.HoldBack();
  // A fabric that has failed looks like a stall at first. The probe tells them apart.
  trouble_.reset();
  probe_.due = true;
  StartWaiting();
}

// Until it is held back, a channel can also take up the bounce buffers and the CQ entries that
// channels to other nodes wait for.
bool Channel::DelaysOtherBacklog() const {
  return context_.waiting.Find([this](const Channel& other) {
    return &other != this && other.connected_ && !other.paused_until_ && !other.backlog_.empty() &&
           other.in_flight_ == 0 &&
           (!stall_guard_.holds_back() || other.address_.node_name() == address_.node_name());
  }) != nullptr;
}

void Channel::StopHoldingBack() {
  if (!stall_guard_.holds_back()) return;
  stall_guard_.StopHoldingBack();
  paused_until_.reset();
}

// Verdicts.

void Channel::OnDelivered(Request& request) {
  --in_flight_;
  trouble_.reset();
  stall_guard_.NoteMovement();
  if (stall_guard_.holds_back() && request.needs_receive_buffer()) [[unlikely]]
    StopHoldingBack();
  EndRequest(request, {});
}

void Channel::OnUndelivered(Request& request, Verdict verdict, const char* detail) {
  --in_flight_;
  stall_guard_.NoteMovement();
  StartWaiting();
  const bool is_own = &request == &introduction_ || &request == &probe_;
  if (verdict == Verdict::kRejected && !is_own) {
    return EndRequest(request, {FI_EIO, address_.ToString() + " refused a request: " + detail});
  }
  if (verdict == Verdict::kPeerGone) MarkGone();
  if (verdict == Verdict::kUnknown || verdict == Verdict::kRejected) {
    rail_failed_ = true;
    // Only a delivery stops the timeout, and a stopped receiver takes no packet.
    probe_.due = true;
    NoteTrouble({FI_ETIMEDOUT, "the fabric does not deliver; try `xrcctl peer ping`"});
  }
  if ((verdict == Verdict::kUnknown || verdict == Verdict::kCut) && !request.IsSafeToReplay()) {
    return EndRequest(request, {FI_EIO, "a request to " + address_.ToString() +
                                            " may or may not have taken effect: " + detail});
  }
  if (is_own) {
    static_cast<OwnRequest&>(request).due = true;
  } else {
    backlog_.Return(request);
  }
}

void Channel::EndRequest(Request& request, const Failure& failure) {
  context_.requests_delaying_close -= request.delays_close ? 1 : 0;
  request.OnEnded(failure);
}

// Rails.

void Channel::Disconnect() {
  rail_->Release(route_);
  connected_ = introduction_.due = false;
}

void Channel::MoveToNextRail() {
  rail_failed_ = false;
  const std::vector<Rail*>& rails = context_.options.rails;
  if (rails.size() == 1 || is_local()) return;
  Disconnect();
  const auto next = std::ranges::find(rails, rail_) + 1;
  rail_ = next != rails.end() ? *next : rails.front();
  reconnecting_ = true;
}

// Failures.

void Channel::HandleRefusal(RailStatus status) {
  if (status == RailStatus::kOk || in_flight_ != 0) {
    refused_since_.reset();
  } else if (!refused_since_) {
    refused_since_ = context_.options.clock();
  }
  if (status == RailStatus::kOk) return;
  const Failure& cause = rail_->last_failure();
  if (status == RailStatus::kBusy) {
    // The rail's own attempt may have a later deadline.
    if (trouble_ && in_flight_ == 0) FailIfTimedOut();
  } else if (status == RailStatus::kPeerGone) {
    MarkGone(cause.code, cause.message);
  } else if (status == RailStatus::kLinkDown) {
    NoteTrouble(cause);
    if (failure_unreported_) return;
    rail_failed_ = true;
    paused_until_ = context_.options.clock() + kReconnectPause;
  } else {
    MarkFailed(cause.code, cause.message);
  }
}

void Channel::NoteTrouble(const Failure& cause) {
  if (!trouble_) {
    trouble_ = std::make_unique<Trouble>(refused_since_.value_or(context_.options.clock()));
  }
  trouble_->cause = cause;
  FailIfTimedOut();
}

void Channel::FailIfTimedOut() {
  if (context_.options.clock() - trouble_->since <= context_.options.timeout) return;
  MarkFailed(trouble_->cause.code, trouble_->cause.message);
}

void Channel::MarkFailed(int code, const std::string& reason) {
  if (gone_) return;
  failure_ = {code, "cannot reach " + address_.ToString() + ": " + reason};
  failure_unreported_ = true;
  StartWaiting();
}

void Channel::MarkGone(int code, const std::string& reason) {
  MarkFailed(code, reason);
  gone_ = true;
}

void Channel::CheckWhetherGone() {
  if (connected_ ? rail_->IsPeerGone(route_) : watch_.IsPeerGone(*context_.options.rails.front())) {
    MarkGone();
  }
}

Failure Channel::FailBacklog() {
  Failure failure = failure_;
  if (!backlog_.empty()) FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
  Disconnect();
  failure_unreported_ = reconnecting_ = rail_failed_ = probe_.due = false;
  trouble_.reset();
  refused_since_.reset();
  StopHoldingBack();
  if (gone_) watch_.Stop(*context_.options.rails.front());
  WatchPeer();
  // A request's owner may submit it again at once. That is for the next attempt.
  for (Backlog failed = std::exchange(backlog_, {}); !failed.empty();) {
    EndRequest(failed.PopFront(), failure);
  }
  if (!backlog_.empty()) paused_until_ = context_.options.clock() + kPauseAfterFailure;
  return failure;
}

}  // namespace xrcm::ofi
