#include "provider/channel/channel.h"

#include <algorithm>

#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

// Between attempts to connect while a link is down.
constexpr std::chrono::milliseconds kReconnectPause(100);
// Before a new attempt that only the protocol's own requests ask for.
constexpr std::chrono::seconds kPauseAfterFailure(1);

}  // namespace

Channel::Channel(ChannelContext& context, uint64_t peer_id)
    : context_(context), address_{.id = peer_id}, rail_(context.options.rails.front()) {}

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
void Channel::Submit(ReadRequest& read) { PostOrQueue(read); }

// A packet gets its number when it is first posted, and keeps it. So an ack can pass the messages
// that wait, and a cancelled message leaves no gap.
RailStatus Channel::Post(PacketRequest& packet) {
  if (!packet.was_posted) {
    packet.header().source = context_.own_id;
    packet.header().sequence = last_sequence_ + 1;
  }
  const RailStatus status = rail_->PostSend(route_, packet.head(), packet.tail, packet);
  if (status != RailStatus::kOk) return status;
  if (!std::exchange(packet.was_posted, true)) ++last_sequence_;
  ++in_flight_;
  return status;
}

RailStatus Channel::Post(ReadRequest& read) {
  const RailStatus status = rail_->PostRead(route_, read.extent, read);
  if (status == RailStatus::kOk) ++in_flight_;
  return status;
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
  if (!connected_ && (reconnecting_ || !backlog_.empty())) {
    const RailStatus status = rail_->Connect(address_, route_);
    if (status != RailStatus::kOk) return status;
    connected_ = true;
    reconnecting_ = false;
  }
  while (Request* const request = backlog_.front()) {
    const RailStatus status = request->type == Request::Type::kPacket
                                  ? Post(static_cast<PacketRequest&>(*request))
                                  : Post(static_cast<ReadRequest&>(*request));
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
  context_.waiting.Remove(this);
  waiting_ = false;
}

// Verdicts.

void Channel::OnDelivered(Request& request) {
  --in_flight_;
  troubled_since_.reset();
  EndRequest(request, {});
}

void Channel::OnUndelivered(Request& request, Verdict verdict, const char* detail) {
  --in_flight_;
  StartWaiting();
  if (verdict == Verdict::kRejected) {
    return EndRequest(request, {FI_EIO, address_.ToString() + " refused a request: " + detail});
  }
  if (verdict == Verdict::kPeerGone) MarkGone();
  if (verdict == Verdict::kUnknown) {
    rail_failed_ = true;
    if (NoteTrouble()) {
      MarkFailed(FI_ETIMEDOUT, "the fabric does not deliver; try `xrcctl peer ping`");
    }
    if (!request.IsSafeToReplay()) {
      return EndRequest(request, {FI_EIO, "a request to " + address_.ToString() +
                                              " may or may not have taken effect: " + detail});
    }
  }
  backlog_.Return(request);
}

void Channel::EndRequest(Request& request, const Failure& failure) {
  context_.requests_delaying_close -= request.delays_close ? 1 : 0;
  request.OnEnded(failure);
}

// Rails.

void Channel::Disconnect() {
  rail_->Release(route_);
  connected_ = false;
}

void Channel::MoveToNextRail() {
  rail_failed_ = false;
  const std::vector<Rail*>& rails = context_.options.rails;
  if (rails.size() == 1) return;
  Disconnect();
  const auto next = std::ranges::find(rails, rail_) + 1;
  rail_ = next != rails.end() ? *next : rails.front();
  reconnecting_ = true;
}

// Failures.

void Channel::HandleRefusal(RailStatus status) {
  if (status == RailStatus::kOk || status == RailStatus::kBusy) return;
  const Failure& cause = rail_->last_failure();
  if (status == RailStatus::kPeerGone) {
    MarkGone(cause.code, cause.message);
  } else if (status == RailStatus::kLinkDown && !NoteTrouble()) {
    rail_failed_ = true;
    paused_until_ = context_.options.clock() + kReconnectPause;
  } else {
    MarkFailed(cause.code, cause.message);
  }
}

bool Channel::NoteTrouble() {
  const TimePoint now = context_.options.clock();
  if (!troubled_since_) troubled_since_ = now;
  return now - *troubled_since_ > context_.options.timeout;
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
  if (connected_ && rail_->IsPeerGone(route_)) MarkGone();
}

Failure Channel::FailBacklog() {
  Failure failure = failure_;
  if (!backlog_.empty()) FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
  Disconnect();
  failure_unreported_ = reconnecting_ = rail_failed_ = false;
  troubled_since_.reset();
  // A request's owner may submit it again at once. That is for the next attempt.
  for (Backlog failed = std::exchange(backlog_, {}); !failed.empty();) {
    EndRequest(failed.PopFront(), failure);
  }
  if (!backlog_.empty()) paused_until_ = context_.options.clock() + kPauseAfterFailure;
  return failure;
}

}  // namespace xrcm::ofi
