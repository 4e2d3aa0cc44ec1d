#include "client/lib/endpoint/endpoint.h"

#include <algorithm>
#include <variant>

#include "base/try.h"
#include "client/lib/endpoint/posting.h"
#include "client/lib/names.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kShortestAbsence{100};

Destination& DestinationOf(xrcm_destination* handle) { return *static_cast<Destination*>(handle); }

// Only the caller's polls can end these, so a blocking call must not wait for them.
bool AwaitsPolls(const Connection& connection) {
  return connection.is_closing() || connection.has_failures();
}

}  // namespace

Endpoint::Endpoint(Domain& domain, EndpointResources resources)
    : hold_(domain, Domain::Hold::kEndpoint),
      context_{Scheduler(domain), domain, this},
      resources_(std::move(resources)),
      connections_(*this, domain, mailbox().raised()),
      budget_(connections_, options().cq_entries),
      connector_(context_, resources_, connections_, budget_,
                 [this](Connection& connection) { resolver_.OpenDestinations(connection); }),
      verdicts_(context_,
                [this](Connection& connection) { resolver_.OpenDestinations(connection); }),
      repairer_(context_, connections_, budget_, connector_, verdicts_),
      evictions_(context_, connections_, connector_, repairer_),
      cq_reader_(options().cq, connections_, repairer_, verdicts_),
      destinations_(domain, connections_, connector_),
      resolver_(context_, destinations_, repairer_) {}

Result<std::unique_ptr<Endpoint>> Endpoint::Create(Domain& domain, xrcm_endpoint_options options) {
  XRCM_ASSIGN_OR_RETURN(EndpointResources resources, EndpointResources::Create(domain, options));
  std::unique_ptr<Endpoint> endpoint(new Endpoint(domain, std::move(resources)));
  XRCM_ASSIGN_OR_RETURN(endpoint->context_.number, domain.AddEndpoint(*endpoint));
  endpoint->FollowHints(domain.TakeHints());
  return endpoint;
}

void Endpoint::FollowHints(const Hints& hints) {
  Domain& domain = context_.domain;
  spares().StartCreating(hints.expected_nodes);
  if (hints.connect_ahead.empty()) return;
  for (const std::string& spelling : hints.connect_ahead) {
    const std::string node = domain.node_names().Respell(spelling);
    if (node == domain.node()) continue;
    Connection& connection = connections_.FindOrAdd(node);
    connector_.RequestConnect(connection, domain.DeadlineIn());
    connection.only_hinted = true;
  }
  StartQueued();
}

Endpoint::~Endpoint() {
  Domain& domain = context_.domain;
  domain.watchlist().Remove(*this);
  domain.events().Forget(static_cast<xrcm_endpoint*>(this));
  // Jobs and tasks may own QPs, which must go before the CQ.
  context_.scheduler.Close();
  connector_.DisconnectAll();
  // Only now may another endpoint take the CQ.
  domain.RemoveEndpoint(context_.number);
}

template <typename Change>
auto Endpoint::Update(const Change& change) {
  if (mailbox().out_of_memory()) throw EndpointOutOfMemory();
  try {
    auto result = change();
    // Without a device, every poll must take the slow path, which gives the error.
    mailbox().UpdateFlag(resolver_.HasQueued() || connector_.HasQueued() || !verdicts_.empty() ||
                         destinations_.sweep_due() || device_lost_);
    return result;
  } catch (const std::bad_alloc&) {
    mailbox().ReportOutOfMemory();
    throw EndpointOutOfMemory();
  }
}

void Endpoint::RunTasks() {
  if (!mailbox().raised().set()) return;
  // A rank may compute for minutes between two polls. That is no sign that a peer is silent, so the
  // time does not count against any deadline.
  const Clock::time_point now = Clock::now();
  const Clock::duration absence = now - std::max(attended_at_, mailbox().raised_at());
  if (absence >= kShortestAbsence) {
    attended_at_ = now;
    for (Destination& destination : destinations_.all()) destination.resolve.deadline += absence;
    for (Connection& connection : connections_.all()) connection.Postpone(absence);
  }
  context_.scheduler.RunTasks();
}

void Endpoint::StartQueued() {
  resolver_.StartQueued();
  connector_.StartQueued();
  attended_at_ = Clock::now();
}

void Endpoint::RequestPath(Destination& destination, Deadline deadline, bool connect) {
  if (destination.phase() == Destination::Phase::kFailed) return;
  resolver_.RequestResolve(destination, deadline, connect);
  if (connect) connector_.RequestConnect(*destination.connection, deadline);
}

Status Endpoint::Resolve(std::span<const xrcm_address> addresses, int flags, uint32_t timeout_ms,
                         xrcm_destination** out) {
  const bool connect = (flags & XRCM_CONNECT) != 0;
  const bool lazy = (flags & XRCM_LAZY) != 0;
  constexpr int kKnown =
      XRCM_NOWAIT | XRCM_MUST_EXIST | XRCM_CONNECT | XRCM_LAZY | XRCM_LIST_NEIGHBOURS;
  if ((flags & ~kKnown) != 0 || (lazy && connect)) {
    return Error{EINVAL, "resolve: unknown flags, or XRCM_LAZY with XRCM_CONNECT"};
  }
  for (const xrcm_address& address : addresses) {
    if (address.node == nullptr) return Error{EINVAL, "resolve: an address has a null node"};
    XRCM_RETURN_IF_ERROR(CheckName("node", address.node));
  }
  return Update([&]() -> Status {
    RunTasks();
    const Deadline deadline = context_.domain.DeadlineIn(timeout_ms);
    for (size_t i = 0; i < addresses.size(); ++i) {
      Destination& destination =
          destinations_.FindOrAdd(addresses[i], (flags & XRCM_MUST_EXIST) != 0);
      destination.resolve.timeout_ms = timeout_ms;
      destination.resolve.lists_neighbours |= (flags & XRCM_LIST_NEIGHBOURS) != 0;
      out[i] = &destination;
      if (context_.lost) destinations_.Fail(destination, *context_.lost);
      if (!lazy) RequestPath(destination, deadline, connect);
    }
    if (!lazy && (flags & XRCM_NOWAIT) == 0)
      return Await({out, addresses.size()}, deadline, connect);
    return context_.lost ? Status(*context_.lost) : Status();
  });
}

Status Endpoint::Connect(std::span<xrcm_destination* const> destinations, int flags,
                         uint32_t timeout_ms) {
  if ((flags & ~XRCM_NOWAIT) != 0) return Error{EINVAL, "connect: the only flag is XRCM_NOWAIT"};
  for (xrcm_destination* handle : destinations) {
    if (handle == nullptr || &DestinationOf(handle).connection->endpoint() != this) {
      return Error{EINVAL, "connect: a destination is null, or of another endpoint than the first"};
    }
  }
  return Update([&] {
    RunTasks();
    const Deadline deadline = context_.domain.DeadlineIn(timeout_ms);
    for (xrcm_destination* handle : destinations)
      RequestPath(DestinationOf(handle), deadline, true);
    return (flags & XRCM_NOWAIT) != 0 ? Status() : Await(destinations, deadline, true);
  });
}

// The QP that a blocking call waits for may be that of one of this endpoint's own connections,
// whose requests complete only in the CQ.
void Endpoint::DrainEvictedConnections() {
  if (device_lost_ || !repairer_.has_evicted_connections()) return;
  cq_reader_.SetAllAside();
  if (!repairer_.has_evicted_connections() || std::exchange(drain_due_, true)) return;
  context_.scheduler.After(Milliseconds(1), [this] { drain_due_ = false; });
}

Status Endpoint::Await(std::span<xrcm_destination* const> destinations, Deadline deadline,
                       bool connect) {
  const Clock::time_point began = Clock::now();
  const auto succeeded = [connect, began](const Destination& destination) {
    if (destination.phase() == Destination::Phase::kFailed) return false;
    if (!connect || destination.open()) return destination.known();
    // It was open, and has been evicted to make room for a later one.
    return destination.known() && destination.CurrentError() == nullptr &&
           destination.connection->state() == Connection::State::kIdle &&
           destination.connection->evicted_at >= began;
  };
  const auto finished = [&](const Destination& destination) {
    if (succeeded(destination) || destination.phase() == Destination::Phase::kFailed) return true;
    if (!connect || !destination.known()) return false;
    return destination.CurrentError() != nullptr || AwaitsPolls(*destination.connection);
  };
  // Each request times out at its own deadline, with the daemon's reason. This later limit matters
  // only when an earlier call gave a destination a longer one.
  size_t seen_finished = 0;
  context_.scheduler.Block(deadline + Daemon::kGrace + Milliseconds(100), [&] {
    DrainEvictedConnections();
    StartQueued();
    while (seen_finished < destinations.size() &&
           finished(DestinationOf(destinations[seen_finished]))) {
      ++seen_finished;
    }
    return seen_finished == destinations.size();
  });
  for (size_t i = 0; i < destinations.size(); ++i) {
    const Destination& destination = DestinationOf(destinations[i]);
    if (succeeded(destination)) continue;
    if (const Error* error = destination.CurrentError()) return *error;
    const bool awaits_polls = AwaitsPolls(*destination.connection);
    // It was ready, and its connection has begun to be renewed since. That can happen at any time.
    if (i < seen_finished && !awaits_polls) continue;
    if (connect && awaits_polls) {
      return Error{EAGAIN, "connect to " + destination.Name() +
                               ": poll the requests of the last connection first"};
    }
    return Error{ETIMEDOUT, (destination.known() ? "connect to " : "resolve ") +
                                destination.Name() + ": " +
                                destination.connection->WithFirstCause("no answer in time")};
  }
  return {};
}

void Endpoint::Disconnect(const std::string& node) {
  Update([&] {
    RunTasks();
    if (Connection* connection = connections_.Find(context_.domain.node_names().Respell(node))) {
      connection->repairing = false;
      repairer_.Drain(*connection, false);
      connector_.StartQueued();
    }
    return std::monostate();
  });
}

Status Endpoint::CutConnection(Connection& connection) {
  return Update([&] {
    RunTasks();
    return repairer_.Cut(connection);
  });
}

void Endpoint::Release(Destination& destination) {
  Update([&] {
    destinations_.Release(destination);
    return std::monostate();
  });
}

bool Endpoint::Flush() {
  return Update([this] {
    bool finished = true;
    for (Connection& connection : connections_.all()) {
      if (connection.state() != Connection::State::kBroken) ForceCompletion(connection, budget_);
      finished &= connection.ring.empty() && !connection.has_verdicts();
    }
    return finished;
  });
}

int Endpoint::PostSlowly(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  if (mailbox().raised().set() || !destination.open()) {
    if (inherited.set()) return RefuseCall("xrcm_post", true);
    const int refusal = Update([&] {
      RunTasks();
      return destination.open() ? 0 : RefusePost(destination);
    });
    if (refusal != 0) return refusal;
  }
  return PostList(destination, wr, bad_wr, budget_);
}

// Gives the errno of a post to a destination that is not open, and starts the resolve or the
// connect that it still needs.
int Endpoint::RefusePost(Destination& destination) {
  using Phase = Destination::Phase;
  Connection& connection = *destination.connection;
  if (destination.phase() == Phase::kFailed) return Report(*destination.error);
  if (destination.known()) {
    if (const Error* failure = connection.TakeFailureForPost()) return Report(*failure);
  }
  connection.post_waits = true;
  const std::shared_ptr<const Error> failed_refresh = destination.error;
  const bool under_way = destination.phase() != Phase::kLazy && failed_refresh == nullptr &&
                         connection.state() != Connection::State::kIdle && !connection.only_hinted;
  if (under_way) {
    // RequestPath would move the deadline on with every post.
    connection.reconnect = true;
  } else if (connection.failure() == nullptr || destination.phase() != Phase::kResolving) {
    RequestPath(destination, context_.domain.DeadlineIn(destination.resolve.timeout_ms), true);
  }
  return failed_refresh != nullptr ? Report(*failed_refresh) : EAGAIN;
}

int Endpoint::PollSlowly(xrcm_completion* out, int max) {
  if (inherited.set()) return -RefuseCall("xrcm_poll", true);
  return Update([&] {
    destinations_.FreeReleased();
    RunTasks();
    const int taken = verdicts_.Take(out, max);
    StartQueued();
    if (!device_lost_) return cq_reader_.ReadRest(out, max, taken);
    return taken != 0 || !verdicts_.empty() ? taken : -Report(*context_.lost);
  });
}

int Endpoint::FinishPoll(xrcm_completion* out, int max, int taken) {
  return Update([&] { return cq_reader_.ReadRest(out, max, taken); });
}

void Endpoint::SweepCq(verbs::Srqn destroyed) noexcept try {
  Update([&] {
    // An earlier sweep may have set some of them aside.
    verdicts_.DropReceivesOf(destroyed);
    if (!device_lost_) cq_reader_.SetAllAside();
    return std::monostate();
  });
} catch (const EndpointOutOfMemory&) {
  // The queue is gone all the same, and the endpoint's next call reports this.
}

void Endpoint::OnQueueGone(QueueId queue, QueueKey key) {
  Connection& connection = connections_.FindOrAdd(*queue.node);
  resolver_.OnQueueGone(connection, key, queue.incarnation);
  verdicts_.OnQueueGone(connection, queue.incarnation);
}

void Endpoint::OnDomainLost(const Error& error) {
  context_.lost = error;
  for (Destination& destination : destinations_.all()) destinations_.Fail(destination, error);
  for (Connection& connection : connections_.all()) repairer_.Drain(connection, false);
}

void Endpoint::OnDeviceLost() {
  if (!std::exchange(device_lost_, true)) cq_reader_.SetAllAside();
  repairer_.OnDeviceLost();
}

}  // namespace xrcm::client
