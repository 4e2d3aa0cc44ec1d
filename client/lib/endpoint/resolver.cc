#include "client/lib/endpoint/resolver.h"

#include <algorithm>

#include "proto/constants.h"

namespace xrcm::client {
namespace {

using Phase = Destination::Phase;

constexpr Milliseconds kRefreshPause{20};

// The rule of Epoch in types.proto: the resolve must be no older than the connection. That keeps a
// message from reaching the next owner of a reused SRQ number.
bool MayPost(const Epoch& queue, const Epoch& connection) {
  return queue.domain_incarnation == connection.domain_incarnation &&
         queue.withdrawals >= connection.withdrawals;
}

bool WantsNeighbours(const Destination* destination) {
  return destination->resolve.lists_neighbours && !destination->known();
}

}  // namespace

void Resolver::RequestResolve(Destination& destination, Deadline deadline, bool to_post) {
  if (destination.phase() == Phase::kFailed) return;
  if (destination.phase() == Phase::kResolving) {
    destination.resolve.deadline = std::max(destination.resolve.deadline, deadline);
  } else if (!destination.known() || (to_post && destination.error != nullptr)) {
    BeginResolve(destination, deadline);
  }
}

void Resolver::BeginResolve(Destination& destination, Deadline deadline) {
  destination.Enter(Phase::kResolving);
  destination.error.reset();
  destination.resolve.deadline = deadline;
  destination.resolve.rounds = 0;
  destination.resolve.pending = true;
  queued_.push_back(&destination);
}

void Resolver::StartQueued() {
  std::vector<Destination*> batches[2];
  for (Destination* destination : std::exchange(queued_, {})) {
    destination->resolve.pending = destination->phase() == Phase::kResolving;
    if (!destination->resolve.pending) continue;
    // A queue that was found once is not waited for again.
    const bool must_exist = destination->must_exist || destination->known();
    std::vector<Destination*>& batch = batches[must_exist];
    batch.push_back(destination);
    if (batch.size() == protocol::kMaxBatch) SendBatch(std::exchange(batch, {}), must_exist);
  }
  for (const bool must_exist : {false, true}) {
    if (!batches[must_exist].empty()) SendBatch(std::move(batches[must_exist]), must_exist);
  }
}

void Resolver::SendBatch(std::vector<Destination*> batch, bool must_exist) {
  // The daemon gives a node's list to the first of its destinations.
  std::ranges::partition(batch, WantsNeighbours);
  std::vector<QueueName> names;
  names.reserve(batch.size());
  Deadline earliest = kNever;
  uint8_t rounds = UINT8_MAX;
  const ResolveManner manner{must_exist, WantsNeighbours(batch.front())};
  for (Destination* destination : batch) {
    const Connection& connection = *destination->connection;
    names.push_back({connection.node(), destination->key});
    earliest = std::min(earliest, destination->resolve.deadline);
    rounds = std::min(rounds, destination->resolve.rounds);
    const bool open = connection.state() == Connection::State::kOpen;
    destination->resolve.open_generation = open ? connection.generation() : 0;
  }
  const Timeouts timeouts{earliest, PartialAnswerAfter(batch.size(), rounds)};
  auto done = [this, mailbox = context_.scheduler.mailbox(),
               batch = std::move(batch)](std::vector<Result<ResolvedQueue>> answers) {
    mailbox->Post([this, batch, answers = std::move(answers)] {
      for (size_t i = 0; i < batch.size(); ++i) OnAnswer(*batch[i], answers[i]);
    });
  };
  context_.domain.daemon().Resolve(std::move(names), manner, timeouts, std::move(done));
}

void Resolver::OnAnswer(Destination& destination, const Result<ResolvedQueue>& answer) {
  auto& resolve = destination.resolve;
  resolve.pending = false;
  if (destination.phase() != Phase::kResolving) {
    if (destination.references == 0) destinations_.RequestSweep();
    return;
  }
  // The batch, or the daemon's limit on waits, may have had less time than this destination.
  const bool time_left = Clock::now() + Milliseconds(2) < resolve.deadline;
  if (answer.code() == EINPROGRESS || (answer.code() == ETIMEDOUT && time_left)) {
    if (resolve.rounds < UINT8_MAX) ++resolve.rounds;
    resolve.pending = true;
    return queued_.push_back(&destination);
  }
  Watchlist& watchlist = context_.domain.watchlist();
  const std::string* node = &destination.connection->node();
  if (destination.known() &&
      (answer.ok() ? answer->incarnation != destination.incarnation : answer.code() == ENOENT)) {
    watchlist.ReportGone({node, destination.incarnation});
    return FailAsGone(destination);
  }
  if (!answer) {
    Error error{answer.code(), "resolve " + destination.Name() + ": " + answer.error().message};
    if (!destination.known()) return destinations_.Fail(destination, std::move(error));
    destination.error = std::make_shared<const Error>(std::move(error));
    return destination.Enter(Phase::kResolved);
  }
  destination.Enter(Phase::kResolved);
  destination.epoch = answer->epoch;
  if (!destination.known()) {
    destination.incarnation = answer->incarnation;
    destination.srqn = answer->srqn;
    destination.data = answer->data;
    if (resolve.lists_neighbours) destination.neighbours = answer->neighbours;
    if (!watchlist.Add({node, answer->incarnation}, destination.key,
                       destination.connection->endpoint(), &destination)) {
      return FailAsGone(destination);
    }
  }
  OpenIfSafe(destination);
}

// A resolve and a connect run side by side, so either may be the older of the two.
void Resolver::OpenIfSafe(Destination& destination) {
  Connection& connection = *destination.connection;
  if (destination.phase() != Phase::kResolved || connection.state() != Connection::State::kOpen) {
    return;
  }
  const Epoch& epoch = connection.grant->epoch;
  if (MayPost(destination.epoch, epoch)) {
    destination.error.reset();
    destination.was_open = true;
    if (!connection.has_failures()) destination.target = &connection;
  } else if (destination.resolve.open_generation != connection.generation()) {
    // The resolve left before the connection opened.
    BeginResolve(destination, context_.domain.DeadlineIn(destination.resolve.timeout_ms));
  } else if (destination.epoch.domain_incarnation != epoch.domain_incarnation) {
    // The resolve is the newer one, so the connection leads to a domain that has ended.
    repairer_.Drain(connection, true);
  } else {
    // The daemon's copy of that node's queues lags behind the connection.
    destination.Enter(Phase::kResolving);
    destination.resolve.pending = true;
    context_.scheduler.After(kRefreshPause,
                             [this, &destination] { queued_.push_back(&destination); });
  }
}

void Resolver::OpenDestinations(Connection& connection) {
  for (const auto& [key, destination] : connection.destinations) OpenIfSafe(*destination);
}

void Resolver::OnQueueGone(Connection& connection, QueueKey key, uint64_t incarnation) {
  std::vector<Destination*> gone;
  for (auto [entry, end] = connection.destinations.equal_range(Pack(key)); entry != end; ++entry) {
    if (entry->second->incarnation == incarnation) gone.push_back(entry->second);
  }
  for (Destination* destination : gone) FailAsGone(*destination);
}

void Resolver::FailAsGone(Destination& destination) {
  destinations_.Fail(
      destination,
      {EPIPE, destination.Name() + " is gone: its queue was destroyed, or its process ended"});
}

}  // namespace xrcm::client
