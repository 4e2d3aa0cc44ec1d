// The part of Endpoint that turns addresses into destinations, and decides which may be posted to.
#include <algorithm>
#include <cstring>

#include "base/try.h"
#include "client/lib/endpoint.h"
#include "client/lib/names.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

using Phase = Destination::Phase;

constexpr Milliseconds kRefreshPause{20};

Destination& Behind(xrcm_destination* handle) { return *static_cast<Destination*>(handle); }

std::string NameOf(const Destination& destination) {
  return Describe(*destination.connection->node, destination.key);
}

Error GoneError(const Destination& destination) {
  return {EPIPE, NameOf(destination) + " is gone: its queue was destroyed, or its process ended"};
}

// The rule of Epoch in types.proto, which keeps a message from the next owner of an SRQ number.
bool MayPost(const Epoch& queue, const Epoch& connection) {
  return queue.domain_incarnation == connection.domain_incarnation &&
         queue.withdrawals >= connection.withdrawals;
}

// Only the caller's polls can end these, so waiting for them would never end.
bool AwaitsPolls(const Connection& connection) {
  return connection.state == Connection::State::kDraining ||
         connection.state == Connection::State::kBroken || connection.has_verdicts();
}

}  // namespace

Status Endpoint::Resolve(std::span<const xrcm_address> addresses, int flags, uint32_t timeout_ms,
                         xrcm_destination** out) {
  const bool connect = (flags & XRCM_CONNECT) != 0;
  const bool lazy = (flags & XRCM_LAZY) != 0;
  if ((flags & ~(XRCM_NOWAIT | XRCM_MUST_EXIST | XRCM_CONNECT | XRCM_LAZY)) != 0 ||
      (lazy && connect)) {
    return Error{EINVAL, "resolve: unknown flags, or XRCM_LAZY with XRCM_CONNECT"};
  }
  for (const xrcm_address& address : addresses) {
    if (address.node == nullptr) return Error{EINVAL, "resolve: an address has a null node"};
    XRCM_RETURN_IF_ERROR(CheckName("node", address.node));
  }
  if (mailbox_->raised()) RunTasks();
  const Deadline deadline = domain_.DeadlineIn(timeout_ms);
  for (size_t i = 0; i < addresses.size(); ++i) {
    Destination& destination = FindOrAdd(addresses[i], (flags & XRCM_MUST_EXIST) != 0);
    destination.timeout_ms = timeout_ms;
    out[i] = &destination;
    if (lost_) Fail(destination, *lost_);
    if (!lazy) Need(destination, deadline, connect);
  }
  Status outcome = lost_ ? Status(*lost_) : Status();
  if (!lazy && (flags & XRCM_NOWAIT) == 0) {
    outcome = AwaitAll({out, addresses.size()}, deadline, connect);
  }
  UpdateMailbox();
  return outcome;
}

Status Endpoint::Connect(std::span<xrcm_destination* const> destinations, int flags,
                         uint32_t timeout_ms) {
  if ((flags & ~XRCM_NOWAIT) != 0) return Error{EINVAL, "connect: the only flag is XRCM_NOWAIT"};
  for (xrcm_destination* handle : destinations) {
    if (handle == nullptr || Behind(handle).connection->endpoint != this) {
      return Error{EINVAL, "connect: a destination is null, or of another endpoint than the first"};
    }
  }
  if (mailbox_->raised()) RunTasks();
  const Deadline deadline = domain_.DeadlineIn(timeout_ms);
  for (xrcm_destination* handle : destinations) Need(Behind(handle), deadline, true);
  Status outcome = (flags & XRCM_NOWAIT) != 0 ? Status() : AwaitAll(destinations, deadline, true);
  UpdateMailbox();
  return outcome;
}

Status Endpoint::AwaitAll(std::span<xrcm_destination* const> destinations, Deadline deadline,
                          bool connect) {
  const auto reached = [connect](const Destination& destination) {
    if (destination.phase == Phase::kFailed) return false;
    return connect ? destination.open() : destination.known();
  };
  const auto settled = [&](const Destination& destination) {
    if (reached(destination) || destination.phase == Phase::kFailed) return true;
    if (!connect || !destination.known()) return false;
    return ErrorOf(destination) != nullptr || AwaitsPolls(*destination.connection);
  };
  // They time out by themselves, with the daemon's words, unless an earlier call allowed longer.
  size_t next = 0;
  Block(deadline + Daemon::kGrace + Milliseconds(100), [&] {
    while (next < destinations.size() && settled(Behind(destinations[next]))) ++next;
    return next == destinations.size();
  });
  for (size_t i = 0; i < destinations.size(); ++i) {
    const Destination& destination = Behind(destinations[i]);
    if (reached(destination)) continue;
    if (const Error* error = ErrorOf(destination)) return *error;
    // It is being replaced since it was last looked at, which is as good as a moment later.
    if (i < next && !AwaitsPolls(*destination.connection)) continue;
    if (connect && AwaitsPolls(*destination.connection)) {
      return Error{EAGAIN, "connect to " + NameOf(destination) +
                               ": poll the requests of the last connection first"};
    }
    return Error{ETIMEDOUT, (destination.known() ? "connect to " : "resolve ") +
                                NameOf(destination) + ": " +
                                destination.connection->WithFirstCause("no answer in time")};
  }
  return {};
}

Connection& Endpoint::ConnectionTo(const std::string& node) {
  Connection& connection = connections_[node];
  if (connection.node == nullptr) {
    connection.endpoint = this;
    connection.attention = &mailbox_->raised();
    connection.node = domain_.Intern(node);
  }
  return connection;
}

Destination& Endpoint::FindOrAdd(const xrcm_address& address, bool must_exist) {
  Connection& connection = ConnectionTo(address.node);
  const QueueKey key{address.rank, address.index};
  for (auto [entry, end] = connection.destinations.equal_range(Pack(key)); entry != end; ++entry) {
    Destination& cached = *entry->second;
    // One that waits for its queue and one that must not wait cannot share a fate.
    if (!cached.known() && cached.must_exist != must_exist) continue;
    ++cached.references;
    return cached;
  }
  Destination& destination = destinations_.emplace_back();
  destination.position = std::prev(destinations_.end());
  destination.connection = &connection;
  destination.key = key;
  destination.must_exist = must_exist;
  connection.destinations.emplace(Pack(key), &destination);
  return destination;
}

// The resolve and the connect run side by side; Admit checks that they fit together.
void Endpoint::Need(Destination& destination, Deadline deadline, bool connect) {
  if (destination.phase == Phase::kFailed) return;
  if (destination.phase == Phase::kLazy) ++destination.connection->in_use;
  if (destination.phase == Phase::kAsking) {
    destination.deadline = std::max(destination.deadline, deadline);
  } else if (!destination.known() || (connect && destination.error != nullptr)) {
    Ask(destination, deadline);
  }
  if (connect) Want(*destination.connection, deadline);
}

void Endpoint::Ask(Destination& destination, Deadline deadline) {
  destination.phase = Phase::kAsking;
  destination.error.reset();
  destination.deadline = deadline;
  destination.rounds = 0;
  destination.pinned = true;
  to_resolve_.push_back(&destination);
}

void Endpoint::StartResolves() {
  std::vector<Destination*> batches[2];
  for (Destination* destination : std::exchange(to_resolve_, {})) {
    destination->pinned = destination->phase == Phase::kAsking;
    if (!destination->pinned) continue;
    const bool must_exist = destination->must_exist || destination->known();
    std::vector<Destination*>& batch = batches[must_exist];
    batch.push_back(destination);
    if (batch.size() == protocol::kMaxBatch) SendResolve(std::exchange(batch, {}), must_exist);
  }
  for (const bool must_exist : {false, true}) {
    if (!batches[must_exist].empty()) SendResolve(std::move(batches[must_exist]), must_exist);
  }
}

void Endpoint::SendResolve(std::vector<Destination*> batch, bool must_exist) {
  std::vector<QueueName> names;
  names.reserve(batch.size());
  Deadline earliest = Deadline::max();
  uint8_t rounds = UINT8_MAX;
  for (Destination* destination : batch) {
    const Connection& connection = *destination->connection;
    names.push_back({*connection.node, destination->key});
    earliest = std::min(earliest, destination->deadline);
    rounds = std::min(rounds, destination->rounds);
    const bool open = connection.state == Connection::State::kOpen;
    destination->asked_under = open ? connection.generation : 0;
  }
  const Patience patience{earliest, AnswerWithin(batch.size(), rounds)};
  domain_.daemon().Resolve(
      std::move(names), must_exist, patience,
      [mailbox = mailbox_, batch = std::move(batch)](std::vector<Result<ResolvedQueue>> answers) {
        mailbox->Post([batch, answers = std::move(answers)](Endpoint& self) {
          for (size_t i = 0; i < batch.size(); ++i) self.OnResolved(*batch[i], answers[i]);
        });
      });
}

void Endpoint::OnResolved(Destination& destination, const Result<ResolvedQueue>& answer) {
  destination.pinned = false;
  if (destination.phase != Phase::kAsking) {
    released_since_poll_ |= destination.references == 0;
    return;
  }
  // The batch, or the daemon's limit on waits, may have had less time than this destination.
  const bool time_left = Clock::now() + Milliseconds(2) < destination.deadline;
  if (answer.code() == EINPROGRESS || (answer.code() == ETIMEDOUT && time_left)) {
    destination.rounds += destination.rounds < UINT8_MAX ? 1 : 0;
    destination.pinned = true;
    return to_resolve_.push_back(&destination);
  }
  const QueueId known{destination.connection->node, destination.incarnation};
  if (destination.known() &&
      (answer.ok() ? answer->incarnation != known.incarnation : answer.code() == ENOENT)) {
    domain_.watchlist().ReportGone(known);
    return Fail(destination, GoneError(destination));
  }
  if (!answer) {
    Error error{answer.code(), "resolve " + NameOf(destination) + ": " + answer.error().message};
    if (!destination.known()) return Fail(destination, std::move(error));
    destination.phase = Phase::kResolved;
    destination.error = std::make_shared<const Error>(std::move(error));
    return;
  }
  destination.phase = Phase::kResolved;
  destination.epoch = answer->epoch;
  if (!destination.known()) {
    destination.incarnation = answer->incarnation;
    destination.srqn = answer->srqn;
    destination.data = answer->data;
    if (!domain_.watchlist().Add({known.node, answer->incarnation}, destination.key, *this,
                                 &destination)) {
      return Fail(destination, GoneError(destination));
    }
  }
  Admit(destination);
}

void Endpoint::Admit(Destination& destination) {
  Connection& connection = *destination.connection;
  if (destination.phase != Phase::kResolved || connection.state != Connection::State::kOpen) return;
  const Epoch& epoch = connection.grant->epoch;
  if (MayPost(destination.epoch, epoch)) {
    destination.error.reset();
    destination.used = true;
    if (!connection.has_verdicts()) destination.lane = &connection;
  } else if (destination.asked_under != connection.generation) {
    Ask(destination, domain_.DeadlineIn(destination.timeout_ms));
  } else if (destination.epoch.domain_incarnation != epoch.domain_incarnation) {
    // The answer is the younger of the two, so the connection leads to a domain that has ended.
    Drain(connection, true);
  } else {
    // The daemon's table of that node lags behind the connection.
    destination.phase = Phase::kAsking;
    destination.pinned = true;
    After(kRefreshPause,
          [&destination](Endpoint& self) { self.to_resolve_.push_back(&destination); });
  }
}

void Endpoint::AdmitAll(Connection& connection) {
  for (const auto& [key, destination] : connection.destinations) Admit(*destination);
}

void Endpoint::OnQueueGone(QueueId queue, QueueKey key) {
  Connection& connection = ConnectionTo(*queue.node);
  std::vector<Destination*> gone;
  for (auto [entry, end] = connection.destinations.equal_range(Pack(key)); entry != end; ++entry) {
    if (entry->second->incarnation == queue.incarnation) gone.push_back(entry->second);
  }
  for (Destination* destination : gone) Fail(*destination, GoneError(*destination));
  if (connection.checking == 0) return;
  if (Behind(connection.held.front().destination).incarnation == queue.incarnation) {
    OnChecked(connection, true);
  }
}

void Endpoint::Fail(Destination& destination, Error error) {
  if (destination.phase == Phase::kFailed) return;
  destination.error = std::make_shared<const Error>(std::move(error));
  Unlist(destination);
}

void Endpoint::Unlist(Destination& destination) {
  Connection& connection = *destination.connection;
  auto entry = connection.destinations.equal_range(Pack(destination.key)).first;
  while (entry->second != &destination) ++entry;
  connection.destinations.erase(entry);
  if (destination.phase != Phase::kLazy) --connection.in_use;
  destination.phase = Phase::kFailed;
  destination.Close();
  // With nobody left to reach, an attempt would only wait for a domain that may never return.
  if (connection.in_use == 0 && (connection.state == Connection::State::kWanted ||
                                 connection.state == Connection::State::kConnecting)) {
    Drop(connection);
  }
}

void Endpoint::Release(Destination& destination) {
  if (--destination.references != 0) return;
  domain_.watchlist().Remove({destination.connection->node, destination.incarnation}, &destination);
  domain_.events().Forget(static_cast<xrcm_destination*>(&destination));
  Fail(destination, {EINVAL, "the destination has been released"});
  if (destination.used || destination.pinned) {
    released_.push_back(&destination);
    released_since_poll_ = true;
  } else {
    destinations_.erase(destination.position);
  }
  UpdateMailbox();
}

// At the start of a poll, when the caller has finished with the completions of the last one.
void Endpoint::FreeReleased() {
  if (!std::exchange(released_since_poll_, false)) return;
  std::erase_if(released_, [this](Destination* destination) {
    Connection& connection = *destination->connection;
    if (destination->pinned || connection.has_verdicts() || connection.ring.Holds(destination)) {
      return false;
    }
    destinations_.erase(destination->position);
    return true;
  });
}

const Error* Endpoint::ErrorOf(const Destination& destination) {
  if (destination.error != nullptr) return destination.error.get();
  const std::optional<Error>& failure = destination.connection->failure;
  return failure && destination.known() ? &*failure : nullptr;
}

xrcm_state Endpoint::StateOf(const Destination& destination) {
  if (destination.open()) return XRCM_STATE_READY;
  if (destination.phase == Phase::kFailed) return XRCM_STATE_FAILED;
  if (destination.phase == Phase::kLazy) return XRCM_STATE_UNRESOLVED;
  if (!destination.known()) return XRCM_STATE_RESOLVING;
  if (ErrorOf(destination) != nullptr) return XRCM_STATE_UNREACHABLE;
  const bool idle = destination.connection->state == Connection::State::kIdle;
  return idle ? XRCM_STATE_RESOLVED : XRCM_STATE_CONNECTING;
}

}  // namespace xrcm::client
