// The part of Endpoint that makes connections. An attempt creates the send QP, asks the daemon for
// a receive QP while it moves its own to INIT, and with both in hand moves on to RTS.
#include <algorithm>

#include "base/escape.h"
#include "client/lib/endpoint.h"
#include "client/lib/send_sizes.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

// Small enough that the first nodes work on their QPs while this one creates the next.
constexpr size_t kConnectBatch = 32;
// After a failed attempt, posts report it for this long before one starts another.
constexpr Milliseconds kFailurePause{1000};

}  // namespace

// One connection's share of a job for the worker.
struct Endpoint::Step {
  Ticket ticket;
  ConnectionRequest request;
  Grant grant;
  verbs::SendQp qp;
  RingSize depth;
  Status outcome;
};

ConnectionId Endpoint::IdOf(const Connection& connection) const {
  return {number_, *connection.node, connection.generation};
}

void Endpoint::Want(Connection& connection, Deadline deadline) {
  using enum Connection::State;
  if (lost_) return;
  if (connection.state == kDraining || connection.state == kBroken) connection.reconnect = true;
  if (connection.state == kWanted || connection.state == kConnecting) {
    connection.deadline = std::max(connection.deadline, deadline);
  }
  if (connection.state != kIdle) return;
  connection.state = kWanted;
  connection.deadline = deadline;
  connection.attempts = 0;
  connection.failure.reset();
  to_connect_.push_back(&connection);
}

void Endpoint::Disconnect(const std::string& node) {
  if (mailbox_->raised()) RunTasks();
  if (const auto found = connections_.find(node); found != connections_.end()) {
    found->second.repairing = false;
    Drain(found->second, false);
    StartConnects();
  }
  UpdateMailbox();
}

void Endpoint::StartConnects() {
  if (!to_disconnect_.empty()) domain_.daemon().Disconnect(std::exchange(to_disconnect_, {}));

  Steps steps;
  Deadline latest;
  const auto create = [&] {
    if (steps != nullptr) CreateQps(std::exchange(steps, nullptr), std::exchange(latest, {}));
  };
  for (Connection* connection : std::exchange(to_connect_, {})) {
    if (connection->state != Connection::State::kWanted) continue;
    connection->state = Connection::State::kConnecting;
    connection->rounds = 0;
    ++connection->generation;
    if (steps == nullptr) steps = std::make_shared<std::vector<Step>>();
    steps->push_back({.ticket = {connection, connection->generation},
                      .request = {IdOf(*connection), {}, connection->repairing}});
    latest = std::max(latest, connection->deadline);
    if (steps->size() == kConnectBatch) create();
  }
  create();

  // Those whose answer was EINPROGRESS.
  std::vector<Ticket> tickets;
  std::vector<ConnectionRequest> requests;
  uint8_t rounds = UINT8_MAX;
  const auto collect = [&] {
    if (tickets.empty()) return;
    const Patience patience{latest, AnswerWithin(tickets.size(), rounds)};
    RequestGrants(std::exchange(tickets, {}), std::exchange(requests, {}), patience);
  };
  for (const Ticket& ticket : std::exchange(to_collect_, {})) {
    if (!ticket.current()) continue;
    const Connection& connection = *ticket.connection;
    tickets.push_back(ticket);
    requests.push_back({IdOf(connection), connection.send_qpn, connection.repairing});
    latest = std::max(latest, connection.deadline);
    rounds = std::min(rounds, connection.rounds);
    if (tickets.size() == protocol::kMaxBatch) collect();
  }
  collect();

  for (const Ticket& ticket : std::exchange(to_finish_, {})) {
    if (!ticket.current()) continue;
    // One job each: on RoCE the move to RTR can wait a second for a neighbour.
    auto step = std::make_shared<Step>(Step{.ticket = ticket,
                                            .grant = *ticket.connection->grant,
                                            .qp = std::move(ticket.connection->send_qp)});
    Offload([this, step = std::move(step)]() mutable {
      const Grant& grant = step->grant;
      step->outcome = step->qp.Modify(verbs::SendQpToRtr(grant.path, grant.receiver));
      if (step->outcome) {
        step->outcome =
            step->qp.Modify(verbs::SendQpToRts(grant.path, grant.receiver.psn, domain_.timers()));
      }
      mailbox_->Post([step = std::move(step)](Endpoint& self) { self.OnQpReady(*step); });
    });
  }
}

void Endpoint::CreateQps(const Steps& steps, Deadline deadline) {
  Offload([this, steps, deadline] {
    const auto create = [this](uint32_t depth) {
      xrcm_endpoint_options sizes = options_;
      sizes.depth = depth;
      return verbs::SendQp::Create(domain_.context(), pd_, cq_, SendQpSizes(sizes));
    };
    std::vector<Ticket> tickets;
    std::vector<ConnectionRequest> requests;
    for (Step& step : *steps) {
      step.depth = RingSize(depths_, SendEntryBytes(options_));
      Result<verbs::SendQp> qp = step.depth.Make(create);
      if (!qp) {
        step.outcome = qp.error();
        continue;
      }
      step.qp = *std::move(qp);
      step.request.send_qpn = step.qp.qpn();
      tickets.push_back(step.ticket);
      requests.push_back(step.request);
    }
    if (const size_t count = tickets.size(); count != 0) {
      RequestGrants(std::move(tickets), std::move(requests), {deadline, AnswerWithin(count, 0)});
    }
    const xrcm_port port = domain_.port();
    for (Step& step : *steps) {
      if (step.qp)
        step.outcome = step.qp.Modify(verbs::SendQpToInit(port.port_num, port.pkey_index));
    }
    mailbox_->Post([steps](Endpoint& self) {
      for (Step& step : *steps) self.OnQpCreated(step);
    });
  });
}

// Also on the worker's thread.
void Endpoint::RequestGrants(std::vector<Ticket> tickets, std::vector<ConnectionRequest> requests,
                             Patience patience) {
  Daemon& daemon = domain_.daemon();
  auto done = [&daemon, mailbox = mailbox_, tickets = std::move(tickets),
               requests](std::vector<Result<Grant>> answers) {
    if (mailbox->Post([tickets, requests, answers = std::move(answers)](Endpoint& self) {
          for (size_t i = 0; i < tickets.size(); ++i)
            self.OnGrant(tickets[i], requests[i], answers[i]);
        })) {
      return;
    }
    // The endpoint is gone, and its Disconnect may have overtaken this call.
    std::vector<ConnectionId> ids;
    for (const ConnectionRequest& request : requests) ids.push_back(request.id);
    daemon.Disconnect(ids);
  };
  daemon.Connect(std::move(requests), patience, std::move(done));
}

void Endpoint::OnQpCreated(Step& step) {
  Connection& connection = *step.ticket.connection;
  if (!step.ticket.current()) return Discard(std::move(step.qp));
  connection.send_qp = std::move(step.qp);
  connection.depth = std::move(step.depth);
  if (!step.outcome) return OnAttemptFailed(connection, step.outcome.error());
  if (connection.grant) to_finish_.push_back(step.ticket);
}

void Endpoint::OnGrant(Ticket ticket, const ConnectionRequest& request,
                       const Result<Grant>& answer) {
  Connection& connection = *ticket.connection;
  if (!ticket.current()) {
    // The Disconnect that ended the attempt may have overtaken its Connect.
    if (answer.ok() || answer.code() == EINPROGRESS) to_disconnect_.push_back(request.id);
    return;
  }
  connection.send_qpn = request.send_qpn;
  if (answer.code() == EINPROGRESS) {
    connection.rounds += connection.rounds < UINT8_MAX ? 1 : 0;
    return to_collect_.push_back(ticket);
  }
  if (!answer) return OnAttemptFailed(connection, answer.error());
  connection.grant = *answer;
  if (connection.send_qp) to_finish_.push_back(ticket);
}

void Endpoint::OnQpReady(Step& step) {
  Connection& connection = *step.ticket.connection;
  if (!step.ticket.current()) return Discard(std::move(step.qp));
  connection.send_qp = std::move(step.qp);
  if (!step.outcome) {
    const Error& error = step.outcome.error();
    return OnAttemptFailed(
        connection, {error.code, error.message + ". The path is " + step.grant.path_description +
                                     "; try `xrcctl peer ping`"});
  }
  connection.ring.Reset(connection.depth.entries() + 1);
  by_qpn_.Insert(Value(connection.send_qp.qpn()), &connection);
  connection.qp = connection.send_qp.get();
  connection.state = Connection::State::kOpen;
  connection.attempts = 0;
  if (std::exchange(connection.repairing, false)) {
    domain_.events().Push({.type = XRCM_EVENT_CONNECTION_REPAIRED,
                           .endpoint = this,
                           .address = {connection.node->c_str()}},
                          "the connection to " + Quote(*connection.node) + " is repaired");
  }
  AdmitAll(connection);
}

void Endpoint::OnAttemptFailed(Connection& connection, const Error& error) {
  Drop(connection);
  // Whoever asks for a connection hears of a refusal at once. A repair has nobody to ask again,
  // and outwaits a port that is down.
  const bool passing = error.code == ETIMEDOUT || error.code == ECONNRESET ||
                       (connection.repairing && error.code != EHOSTUNREACH && error.code != ESTALE);
  const Milliseconds pause(10 << std::min<int>(connection.attempts, 6));
  if (passing && Clock::now() + pause < connection.deadline) {
    if (connection.attempts == 0) connection.first_cause = error.message;
    connection.attempts += connection.attempts < UINT8_MAX ? 1 : 0;
    connection.state = Connection::State::kWanted;
    return After(pause, [&connection](Endpoint& self) { self.to_connect_.push_back(&connection); });
  }
  connection.failure = Error{error.code, "connect to " + Quote(*connection.node) + ": " +
                                             connection.WithFirstCause(error.message)};
  connection.failure_reported = false;
  connection.retry_at = Clock::now() + kFailurePause;
}

void Endpoint::Drop(Connection& connection) {
  if (connection.qp != nullptr) by_qpn_.Erase(&connection);
  connection.qp = nullptr;
  connection.ring.Reset(0);
  Settle(connection);
  connection.grant.reset();
  connection.depth = {};
  Discard(std::move(connection.send_qp));
  if (!lost_ && connection.state != Connection::State::kWanted) {
    to_disconnect_.push_back(IdOf(connection));
  }
  connection.state = Connection::State::kIdle;
}

void Endpoint::Discard(verbs::SendQp qp) {
  if (!qp) return;
  Offload([doomed = std::make_shared<verbs::SendQp>(std::move(qp))] { *doomed = {}; });
}

}  // namespace xrcm::client
