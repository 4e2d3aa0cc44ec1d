#include "client/lib/endpoint/qp_turns.h"

#include <utility>

namespace xrcm::client {
namespace {

// Otherwise a new attempt would take the QP that was freed for a process that has waited.
constexpr Milliseconds kTurnsAfterLastWait{1000};

}  // namespace

void QpTurns::AwaitAfterRefusal(Connection& connection, Error refusal) {
  waiting_.insert(waiting_.begin(), &connection);
  last_refusal_ = std::move(refusal);
  refusal_unreported_ = true;
}

void QpTurns::DropEnded() {
  std::erase_if(waiting_, [](const Connection* connection) {
    return connection->state() != Connection::State::kWanted || connection->has_turn;
  });
}

void QpTurns::StartQueued() {
  if (!HasQueued()) return;
  DropEnded();
  if (waiting_.empty()) return;
  context_.domain.daemon().AwaitQp(
      std::exchange(refusal_unreported_, false), waiting_.front()->deadline(),
      [this, mailbox = context_.scheduler.mailbox()](const Result<bool>& waited) {
        mailbox->Post([this, waited] { OnAnswer(waited); });
      });
  asking_ = true;
}

void QpTurns::OnAnswer(const Result<bool>& waited) {
  asking_ = false;
  needed_until_ = waited && *waited ? Clock::now() + kTurnsAfterLastWait : Deadline();
  DropEnded();
  if (waiting_.empty()) return;
  if (waited || waited.code() == ETIMEDOUT) {
    Connection& first = *waiting_.front();
    waiting_.erase(waiting_.begin());
    return on_turn_(first, waited ? Status() : waited.error());
  }
  // A daemon of release 0.1.0 gives no turns, and the device's own error then says the most.
  const Error error =
      waited.code() == ENOMEM ? waited.error() : last_refusal_.value_or(waited.error());
  for (Connection* connection : std::exchange(waiting_, {})) {
    if (connection->state() == Connection::State::kWanted) on_turn_(*connection, error);
  }
}

}  // namespace xrcm::client
