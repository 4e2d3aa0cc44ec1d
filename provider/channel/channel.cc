#include "provider/channel/channel.h"

#include <algorithm>

#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

// Before the rails are tried again, once each has refused.
constexpr std::chrono::milliseconds kReconnectPause(100);
// The pause after a failure, when only acks, aborts or throttles wait to be sent again.
constexpr std::chrono::seconds kPauseAfterFailure(1);
constexpr std::chrono::seconds kTickWhileWatchStarts(1);
// A little longer than the longest pause between two attempts to open a rail again.
constexpr std::chrono::seconds kWaitForClosedRails(10);

// How long a peer that owes an answer may be silent before it is probed.
std::chrono::milliseconds ProbeInterval(const ChannelOptions& options) {
  return std::clamp(options.timeout / 4, kTickWhileSending, std::chrono::milliseconds(5000));
}

}  // namespace

Channel::Channel(ChannelContext& context, uint64_t peer_id)
    : context_(context),
      address_{.id = peer_id},
      local_rail_(context.options.local_rail),
      path_(PreferredRail(context.options.rails)),
      watch_(context.options.rails) {}

void Channel::SetAddress(const Address& address) {
  address_ = address;
  traffic_ = &context_.options.counters->TrafficWithNodeOf(address);
  if (local_rail_ != nullptr && address.node_name() == local_rail_->address().node_name()) {
    path_ = Path(*local_rail_);
    watch_.AlsoAsk(*local_rail_);
  }
}

// Posting.

template <typename T>
void Channel::PostOrQueue(T& request) {
  request.channel = this;
  request.was_posted = false;
  context_.requests_delaying_close += request.delays_close ? 1 : 0;
  if (path_.connected() && !waiting_ && Post(request) == RailStatus::kOk) [[likely]]
    return;
  backlog_.Add(request);
  StartWaiting();
}

void Channel::Submit(PacketRequest& packet) { PostOrQueue(packet); }
void Channel::SubmitUnstriped(TransferRequest& transfer) { PostOrQueue(transfer); }

void Channel::Submit(TransferRequest& transfer) {
  if (transfer.may_stripe && WouldStripe(transfer.size) && may_use_side_paths() &&
      path_.ExtentWithKeys(transfer) && selector().TryToStripe(transfer, path_.rail())) {
    transfer.channel = this;
    context_.requests_delaying_close += transfer.delays_close ? 1 : 0;
    return;
  }
  PostOrQueue(transfer);
}

bool Channel::TryDeliver(Header header, Bytes body) {
  if (!is_local() || !path_.connected() || waiting_) return false;
  header.source = context_.introduction.header.source;
  header.sequence = last_sequence_ + 1;
  using HeaderBytes = std::span<const char, sizeof(header)>;
  const HeaderBytes bytes(reinterpret_cast<const char*>(&header), sizeof(header));
  if (!path_.rail().TryDeliver(path_.route(), bytes, body)) return false;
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
  const RailStatus status =
      path_.rail().PostSend(path_.route(), packet.head(), packet.tail, packet);
  if (status != RailStatus::kOk) return status;
  if (!std::exchange(packet.was_posted, true)) ++last_sequence_;
  NotePosted();
  return status;
}

std::optional<Extent> Channel::ExtentOnRail(const TransferRequest& transfer) const {
  if (!is_local()) return path_.ExtentWithKeys(transfer);
  return Extent{transfer.local, transfer.remote_address, transfer.size};
}

// One that lacks a key joins the backlog, and is ended from there.
RailStatus Channel::Post(TransferRequest& transfer) {
  const std::optional<Extent> extent = ExtentOnRail(transfer);
  if (!extent) return RailStatus::kBusy;
  const RailStatus status = path_.PostTransfer(*extent, transfer);
  if (status == RailStatus::kOk) NotePosted();
  return status;
}

RailStatus Channel::PostIfDue(OwnRequest& request) {
  if (!request.due) return RailStatus::kOk;
  if (!may_post()) return RailStatus::kBusy;
  const Introduction introduction =
      introducer_.Complete(context_.introduction, path_.peer_rail().id);
  const Bytes packet(reinterpret_cast<const char*>(&introduction), sizeof(introduction));
  const RailStatus status = &request == &probe_
                                ? path_.rail().PostProbe(path_.route(), request)
                                : path_.rail().PostSend(path_.route(), packet, {}, request);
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

// It does not count as use, or probing a dead rail would keep an idle channel awake.
void Channel::NoteSidePost() {
  ++in_flight_;
  RequestTicks(kTickWhileSending);
}

void Channel::PostBacklog() {
  if (watch_.has_suspicion()) AdvanceWatch();
  if (failure_unreported_) return;
  // What is still in flight may come back too, and must be posted again ahead of the backlog.
  if (in_flight_ != 0 && (backlog_.has_new_returns() || move_ != Move::kNone)) return;
  if (paused_until_ && context_.options.clock() < *paused_until_) return;
  paused_until_.reset();
  if (move_ != Move::kNone) ChangeRail();
  HandleRefusal(ConnectAndPost());
}

RailStatus Channel::Connect() {
  RailStatus status = path_.Connect(address_);
  if (status == RailStatus::kFailed && is_local()) {
    Disconnect();
    path_ = Path(PreferredRail(context_.options.rails));
    status = path_.Connect(address_);
  }
  if (status != RailStatus::kOk) return status;
  if (!is_local()) watch_.NotePeerRails(path_.peer_rail().rail_count, path_.peer_rail().names_hash);
  reconnecting_ = false;
  // On each rail anew, since the receiver may poll this one first.
  introducer_.due = true;
  return status;
}

RailStatus Channel::ConnectAndPost() {
  if (!path_.connected() && (reconnecting_ || probe_.due || !backlog_.empty())) {
    if (const RailStatus status = Connect(); status != RailStatus::kOk) return status;
  }
  for (OwnRequest* const request : std::initializer_list<OwnRequest*>{&probe_, &introducer_}) {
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
  if (!backlog_.empty() || failure_unreported_ || reconnecting_ || move_ != Move::kNone) return;
  if (introducer_.due || probe_.due || watch_.has_suspicion()) return;
  // Off the list, it would post without limit.
  if (stall_guard_.holds_back() && in_flight_ != 0) return;
  StopHoldingBack();
  trouble_.ForgetRefusal();
  // With nothing left to deliver, nothing else would stop the timeout.
  if (in_flight_ == 0 && awaited_answers_ == 0) trouble_.Stop();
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
  if (in_flight_ != 0 && path_.connected()) CutIfStalled(now);
  if (may_use_side_paths()) LookForBetterRail(now);
  if (std::exchange(posted_since_tick_, false) || in_flight_ != 0) {
    quiet_since_ = now;
    return RequestTicks(kTickWhileSending);
  }
  if (awaited_answers_ == 0) {
    if (!watch_.is_starting()) StopTicks();
    return;
  }
  RequestProbeTicks();
  // A suspicion has no timeout of its own, and its look-up may never be answered.
  if ((!waiting_ || watch_.has_suspicion()) &&
      now - quiet_since_ >= ProbeInterval(context_.options)) {
    probe_.due = true;
    StartWaiting();
  }
}

// The peer's end.

// The watch starts at a tick, because most channels have connected by then and need none.
void Channel::WatchPeer() {
  if (gone_ || path_.connected() || address_.is_service_name()) return;
  watch_.Start();
  if (watch_.is_starting()) RequestTicks(kTickWhileWatchStarts);
}

void Channel::AdvanceWatch() {
  if (gone_ || (path_.connected() && !path_.IsPeerGone())) return watch_.Stop();
  const bool may_wait =
      trouble_.is_running() && trouble_.Elapsed(context_.options) < kWaitForClosedRails;
  if (const std::optional<Failure> end = watch_.Advance(address_, may_wait)) {
    MarkGone(end->code, end->message);
  }
  if (watch_.is_starting()) RequestTicks(kTickWhileWatchStarts);
}

void Channel::OnPeerLeftRail(const Failure& cause) {
  if (!watch_.either_has_several_rails() || (is_local() && path_.IsPeerGone())) {
    return MarkGone(cause.code, cause.message);
  }
  if (!gone_ && watch_.Suspect(cause)) StartWaiting();
}

// A failure that has yet to be reported stays, and then counts like a timeout.
bool Channel::ReviveIfGone() {
  if (!gone_ || is_local()) return false;
  gone_ = false;
  watch_.Stop();
  return true;
}

void Channel::CheckWhetherGone() {
  if (path_.IsPeerGone() || watch_.IsPeerGone()) OnPeerLeftRail();
}

// Stalls.

// A cut costs a new connection, so a stall that delays nobody else is left to end by itself.
void Channel::CutIfStalled(TimePoint now) {
  const Blocking blocking = path_.rail().FindBlocking(path_.route());
  if (blocking == Blocking::kNothing) return stall_guard_.NoteMovement();
  if (!stall_guard_.CountTickAtHead(has_other_rails())) return;
  if (blocking != Blocking::kOtherRoutes && !DelaysOtherBacklog()) return;
  if (!path_.rail().Cut(path_.route())) return;
  FI_INFO(&provider, FI_LOG_EP_DATA, "%s takes no packets, and is held back\n",
          address_.ToString().c_str());
  paused_until_ = now + stall_guard_.HoldBack();
  // A fabric that has failed looks like a stall at first. The probe tells them apart.
  trouble_.Stop();
  probe_.due = true;
  StartWaiting();
}

// Until it is held back, a channel can also take up the bounce buffers and the CQ entries that
// channels to other nodes wait for.
bool Channel::DelaysOtherBacklog() const {
  return context_.waiting.Find([this](const Channel& other) {
    return &other != this && !other.is_local() && other.path_.connected() && !other.paused_until_ &&
           !other.backlog_.empty() && other.in_flight_ == 0 &&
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
  if (request.type == Request::Type::kPacket) {
    introducer_.NoteDelivered(static_cast<PacketRequest&>(request).header().sequence);
  }
  trouble_.Stop();
  stall_guard_.NoteMovement();
  if (stall_guard_.holds_back() && request.needs_receive_buffer()) [[unlikely]]
    StopHoldingBack();
  EndRequest(request, {});
}

void Channel::OnUndelivered(Request& request, Verdict verdict, const char* detail) {
  --in_flight_;
  if (request.side != nullptr) {
    return request.side->OnUndelivered(request, verdict, detail, context_.options.clock());
  }
  stall_guard_.NoteMovement();
  StartWaiting();
  const bool is_own = &request == &introducer_ || &request == &probe_;
  if (verdict == Verdict::kRejected && !is_own) {
    introducer_.due |= NoteIfGivenUp(request);
    return EndRequest(request, RefusalOf(detail));
  }
  if (verdict == Verdict::kPeerGone) LeaveRailWithoutPeer({FI_EHOSTUNREACH, kPeerEnded});
  if (verdict == Verdict::kUnknown || verdict == Verdict::kRejected) {
    move_ = Move::kRailFailed;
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
    ++traffic_->resends;
    backlog_.Return(request);
  }
}

bool Channel::NoteIfGivenUp(Request& failed) {
  if (failed.type != Request::Type::kPacket || !failed.was_posted) return false;
  introducer_.NoteGivenUp(static_cast<PacketRequest&>(failed).header().sequence);
  return true;
}

Failure Channel::RefusalOf(const char* detail) const {
  return {FI_EIO, address_.ToString() + " refused a request: " + detail};
}

void Channel::EndRequest(Request& request, const Failure& failure) {
  context_.requests_delaying_close -= request.delays_close ? 1 : 0;
  request.OnEnded(failure);
}

// Rails.

bool Channel::has_other_rails() const { return context_.options.rails.size() > 1 && !is_local(); }

bool Channel::may_use_side_paths() const {
  return has_other_rails() && path_.connected() && move_ == Move::kNone && !gone_ &&
         !failure_unreported_ && !backlog_.has_new_returns() && !stall_guard_.holds_back();
}

bool Channel::WouldStripe(size_t size) const {
  return size >= 2 * size_t{context_.options.smallest_stripe} && path_.rail().role().stripes &&
         has_other_rails();
}

RailSet Channel::transfer_rails() const {
  return path_.rail().role().stripes ? kAllRails : SetOf(path_.rail().rail_id());
}

RailSet Channel::wanted_peer_rails() const {
  if (path_.rail().role().stripes) return kAllRails;
  return path_.connected() ? SetOf(path_.peer_rail().id) : RailSet{0};
}

RailSelector& Channel::selector() {
  if (!selector_) selector_ = std::make_unique<RailSelector>(*this, context_.options);
  return *selector_;
}

void Channel::LookForBetterRail(TimePoint now) {
  if (!selector_ && &PreferredRail(context_.options.rails) == &path_.rail()) return;
  if (selector().HasBetterRail(path_.rail())) {
    move_ = Move::kToBetterRail;
    StartWaiting();
  } else if (posted_since_tick_) {
    selector().ProbeOtherRails(path_.rail(), now);
  }
}

void Channel::Disconnect() {
  path_.Release();
  introducer_.due = false;
}

void Channel::ChangeRail() {
  const Move move = std::exchange(move_, Move::kNone);
  if (!has_other_rails()) {
    // The route is dead, but a new one may find the peer again.
    if (move == Move::kPeerLacksRail) Disconnect();
    return;
  }
  if (move != Move::kToBetterRail) {
    selector().NoteFailure(path_.rail(), move == Move::kPeerLacksRail);
  } else if (!selector().HasBetterRail(path_.rail())) {
    return;
  }
  if (move == Move::kRailFailed && path_.connected()) {
    introducer_.NoteFailedRail(path_.peer_rail().id);
  }
  Disconnect();
  path_ = selector().TakeNextPath(path_.rail());
  introducer_.due = path_.connected();
  reconnecting_ = !path_.connected();
  FI_INFO(&provider, FI_LOG_EP_DATA, "traffic to %s moves to rail %d\n",
          address_.ToString().c_str(), path_.rail().rail_id().index);
}

void Channel::AvoidRails(RailSet failed) {
  if (!may_use_side_paths() || (failed & SetOf(path_.rail().rail_id())) == 0) return;
  move_ = Move::kRailFailedPeer;
  StartWaiting();
}

void Channel::LeaveRailWithoutPeer(const Failure& cause) {
  if (is_local() || !watch_.either_has_several_rails()) return MarkGone(cause.code, cause.message);
  OnPeerLeftRail(cause);
  move_ = Move::kPeerLacksRail;
  // If a rail that the peer does have is failing, that is the cause to report.
  NoteTrouble(trouble_.is_running() ? Failure(trouble_.cause()) : cause);
}

// Failures.

void Channel::HandleRefusal(RailStatus status) {
  if (status == RailStatus::kOk || in_flight_ != 0) {
    trouble_.ForgetRefusal();
  } else {
    trouble_.NoteRefusal(context_.options);
  }
  if (status == RailStatus::kOk) return;
  if (status == RailStatus::kBusy) {
    // The rail's own attempt may have a later deadline.
    if (trouble_.is_running() && in_flight_ == 0) FailIfTimedOut();
    return;
  }
  const Failure& cause = path_.rail().last_failure();
  if (status == RailStatus::kFailed) return MarkFailed(cause.code, cause.message);
  if (status == RailStatus::kPeerGone) {
    LeaveRailWithoutPeer(cause);
  } else {
    move_ = Move::kRailFailed;
    NoteTrouble(cause);
  }
  if (failure_unreported_ || gone_) return;
  if (is_local() || trouble_.CountRefusingRail() % context_.options.rails.size() == 0) {
    paused_until_ = context_.options.clock() + kReconnectPause;
  }
}

void Channel::NoteTrouble(const Failure& cause) {
  trouble_.NoteTrouble(cause, context_.options.clock());
  FailIfTimedOut();
}

void Channel::FailIfTimedOut() {
  if (!trouble_.HasRunOut(context_.options)) return;
  MarkFailed(trouble_.cause().code, trouble_.cause().message);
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

Failure Channel::FailBacklog() {
  Failure failure = failure_;
  if (!backlog_.empty()) FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
  Disconnect();
  if (selector_) selector_->CloseSidePaths();
  failure_unreported_ = reconnecting_ = probe_.due = false;
  move_ = Move::kNone;
  trouble_ = {};
  StopHoldingBack();
  if (gone_) watch_.Stop();
  WatchPeer();
  // A request's owner may submit it again at once. That is for the next attempt.
  is_failing_backlog_ = true;
  for (Backlog failed = std::exchange(backlog_, {}); !failed.empty();) {
    Request& request = failed.PopFront();
    NoteIfGivenUp(request);
    EndRequest(request, failure);
  }
  is_failing_backlog_ = false;
  if (!backlog_.empty()) paused_until_ = context_.options.clock() + kPauseAfterFailure;
  return failure;
}

}  // namespace xrcm::ofi
