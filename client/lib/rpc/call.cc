#include "client/lib/rpc/call.h"

#include <algorithm>

#include "base/escape.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kFirstRetryPause{1};
constexpr Milliseconds kLongestRetryPause{200};

}  // namespace

Error NoAnswerFrom(const std::string& path) {
  return {ETIMEDOUT,
          "xrcmd at " + Quote(path) + " did not answer in time; see `systemctl status xrcmd`"};
}

void Call::Enter(State state, Deadline due) {
  state_ = state;
  due_ = due;
  if (state != State::kRunning) stream_ = 0;
}

void Call::OnSent(StreamId stream) {
  sent_ = true;
  answered_ = false;
  stream_ = stream;
  Enter(State::kRunning, rpc_.deadline);
}

void Call::OnReply(std::string message) {
  reply_ = std::move(message);
  answered_ = true;
  if (rpc_.shape == Rpc::Shape::kUnaryOnReusedStream) OnStreamEnd({.code = CallStatus::kOk});
}

void Call::OnStreamedReply() {
  answered_ = true;
  pause_ = {};
}

void Call::OnStreamEnd(CallStatus status) {
  status_ = std::move(status);
  const int code = status_.code;
  // Any other status comes from gRPC itself, as in a shutdown, so the call is tried again.
  if (status_.garbled || status_.daemon_errno != 0 || code == CallStatus::kOk ||
      code == CallStatus::kDeadlineExceeded || code == CallStatus::kUnimplemented) {
    return Enter(State::kEnded, Clock::now());
  }
  broken_off_ = "broke off the call";
  WaitForNextTry();
}

void Call::OnUnreachable(std::string sentence) {
  status_ = {.message = std::move(sentence)};
  broken_off_ = nullptr;
  WaitForNextTry();
}

void Call::OnBrokenOff(const char* why) {
  status_ = {};
  broken_off_ = why;
  WaitForNextTry();
}

void Call::WaitForNextTry() {
  pause_ = std::clamp(2 * pause_, kFirstRetryPause, kLongestRetryPause);
  Enter(State::kWaiting, std::min(Clock::now() + pause_, rpc_.deadline));
}

void Call::OnDeadline() {
  if (state_ == State::kRunning) {
    status_ = {.code = CallStatus::kDeadlineExceeded};
  } else {
    out_of_time_ = true;
  }
  Enter(State::kEnded, Clock::now());
}

void Call::OnReportFailed() { Enter(State::kEnded, Clock::now() + Milliseconds(10)); }

void Call::Report(const std::string& path) const { rpc_.on_end(Outcome(path)); }

Status Call::Outcome(const std::string& path) const {
  const auto failure = [&](int code, const std::string& what) {
    return Error{code, "xrcmd at " + Quote(path) + " " + what};
  };
  if (out_of_time_) {
    if (broken_off_ == nullptr) return Error{ETIMEDOUT, status_.message};
    return failure(
        ETIMEDOUT,
        broken_off_ + (status_.message.empty() ? "" : ": " + Printable(status_.message)));
  }
  if (status_.garbled || status_.code == CallStatus::kOk) {
    const bool streamed = rpc_.shape == Rpc::Shape::kStreamOfReplies;
    if (!status_.garbled && answered_ && (streamed || rpc_.on_message(reply_))) return {};
    return failure(EPROTO, std::string("gave an answer to ") + rpc_.method + " that is unreadable");
  }
  if (status_.daemon_errno != 0) return Error{status_.daemon_errno, Printable(status_.message)};
  if (status_.code == CallStatus::kDeadlineExceeded) return NoAnswerFrom(path);
  return failure(EOPNOTSUPP, std::string("does not serve ") + rpc_.method);
}

}  // namespace xrcm::client
