#include "client/lib/endpoint/connection.h"

#include <algorithm>

#include "base/escape.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kPauseAfterGivingUp{1000};

}  // namespace

bool Connection::Want(Deadline deadline) {
  only_hinted = false;
  if (is_closing()) reconnect = true;
  if (is_being_made()) deadline_ = std::max(deadline_, deadline);
  if (state_ != State::kIdle) return false;
  state_ = State::kWanted;
  deadline_ = deadline;
  failed_attempts_ = 0;
  failure_.reset();
  return true;
}

void Connection::BeginAttempt() {
  state_ = State::kConnecting;
  rounds = 0;
  ++generation_;
}

void Connection::Open() {
  // One more, for the empty write that makes unsignalled requests complete.
  ring.Reset(depth.entries() + 1);
  qp = send_qp.get();
  state_ = State::kOpen;
  failed_attempts_ = 0;
  last_use_ = Clock::now();
  head_at_last_use_ = ring.head;
}

// The ring cannot come full circle without a post on the slow path.
void Connection::NoteUse(Clock::time_point now) {
  if (!std::exchange(posted_slowly, false) && ring.head == head_at_last_use_) return;
  last_use_ = now;
  head_at_last_use_ = ring.head;
}

void Connection::StopPosts(State state) {
  for (const auto& [key, destination] : destinations) destination->Close();
  state_ = state;
}

verbs::SendQp Connection::Reset() {
  state_ = State::kIdle;
  qp = nullptr;
  ring.Reset(0);
  grant.reset();
  depth = {};
  return std::move(send_qp);
}

std::optional<Milliseconds> Connection::RetryOrGiveUp(const Error& error) {
  // Whoever asks for a connection hears of a refusal at once. A repair has no caller who could ask
  // again, so it also waits out errors such as a port that is down.
  const bool may_pass = error.code == ETIMEDOUT || error.code == ECONNRESET ||
                        (repairing && error.code != EHOSTUNREACH && error.code != ESTALE);
  const Milliseconds pause(10 << std::min(failed_attempts_, 6));
  if (may_pass && Clock::now() + pause < deadline_) {
    if (failed_attempts_++ == 0) first_cause_ = error.message;
    state_ = State::kWanted;
    return pause;
  }
  if (only_hinted) return std::nullopt;
  failure_ = Error{error.code, "connect to " + Quote(node_) + ": " + WithFirstCause(error.message)};
  failure_reported_ = false;
  report_failure_until_ = Clock::now() + kPauseAfterGivingUp;
  return std::nullopt;
}

const Error* Connection::TakeFailureForPost() {
  const bool due =
      failure_ && (!std::exchange(failure_reported_, true) || Clock::now() < report_failure_until_);
  return due ? &*failure_ : nullptr;
}

std::string Connection::WithFirstCause(const std::string& cause) const {
  if (failed_attempts_ == 0 || cause == first_cause_) return cause;
  return cause + ". At first: " + first_cause_;
}

}  // namespace xrcm::client
