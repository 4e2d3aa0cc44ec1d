#include "client/lib/endpoint/connector.h"

#include <algorithm>

#include "base/escape.h"
#include "proto/constants.h"
#include "verbs_core/memory.h"

namespace xrcm::client {
namespace {

// Small enough that the first nodes work on their QPs while this one creates the next.
constexpr size_t kConnectBatch = 32;

// After ENOMEM for a send QP, which can also mean the limit on pinned memory. The device is to
// blame if the process can pin more than the QP would. Nearer to the limit, a receive QP tells,
// since it pins nothing; but another process may have freed a QP in between.
bool IsOutOfQps(const Domain& domain, const verbs::Pd& pd, const RingSize& depth) {
  std::vector<char> memory(2 * depth.bytes());
  return verbs::Mr::Register(pd, memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE).ok() ||
         verbs::ReceiveQp::Create(domain.xrcd()).code() == ENOMEM;
}

}  // namespace

void Connector::RequestConnect(Connection& connection, Deadline deadline) {
  if (!context_.lost && connection.Want(deadline)) to_attempt_.push_back(&connection);
}

bool Connector::HasQueued() const {
  return !to_attempt_.empty() || !to_ask_again_.empty() || !to_move_to_rts_.empty() ||
         !to_disconnect_.empty() || turns_.HasQueued();
}

void Connector::StartQueued() {
  context_.domain.daemon().Disconnect(std::exchange(to_disconnect_, {}));
  StartAttempts();
  turns_.StartQueued();
  AskAgainForGrants();
  for (const Attempt& attempt : std::exchange(to_move_to_rts_, {})) {
    if (attempt.is_current()) StartMoveToRts(attempt);
  }
}

void Connector::OnTurn(Connection& connection, const Status& turn) {
  if (!turn) return FailAttempt(connection, turn.error());
  connection.has_turn = true;
  to_attempt_.push_back(&connection);
}

void Connector::StartAttempts() {
  if (to_attempt_.empty()) return;
  // So that the order of use is known if this attempt finds the adapter full.
  connections_.NoteUses();
  QpJobs jobs;
  Deadline latest;
  const auto start_batch = [&] {
    if (jobs == nullptr) return;
    context_.scheduler.RunVerbs(
        [this, batch = std::exchange(jobs, nullptr), deadline = std::exchange(latest, {})] {
          CreateQps(batch, deadline);
        });
  };
  for (Connection* connection : std::exchange(to_attempt_, {})) {
    const bool has_turn = std::exchange(connection->has_turn, false);
    if (connection->state() != Connection::State::kWanted) continue;
    if (!has_turn && turns_.needed()) {
      turns_.Await(*connection);
      continue;
    }
    connection->BeginAttempt();
    if (jobs == nullptr) jobs = std::make_shared<std::vector<QpJob>>();
    jobs->push_back({.attempt = {connection, connection->generation()},
                     .request = {context_.IdOf(*connection), {}, connection->repairing}});
    latest = std::max(latest, connection->deadline());
    if (jobs->size() == kConnectBatch) start_batch();
  }
  start_batch();
}

void Connector::CreateQp(QpJob& job) {
  job.qp = spares_.Take(job.depth);
  job.in_init = static_cast<bool>(job.qp);
  if (job.qp) return;
  Result<verbs::SendQp> qp = resources_.CreateSendQp(context_.domain.context(), job.depth);
  if (qp) {
    job.qp = *std::move(qp);
    return;
  }
  job.outcome = qp.error();
  job.device_is_full = qp.code() == ENOMEM && IsOutOfQps(context_.domain, resources_.pd, job.depth);
}

void Connector::CreateQps(const QpJobs& jobs, Deadline deadline) {
  std::vector<Attempt> attempts;
  std::vector<ConnectionRequest> requests;
  const QpJob* refused = nullptr;
  for (QpJob& job : *jobs) {
    if (refused != nullptr) {
      job.outcome = refused->outcome;
      job.device_is_full = true;
      continue;
    }
    CreateQp(job);
    if (job.device_is_full) refused = &job;
    if (!job.qp) continue;
    job.request.send_qpn = job.qp.qpn();
    attempts.push_back(job.attempt);
    requests.push_back(job.request);
  }
  if (const size_t count = attempts.size(); count != 0) {
    RequestGrants(std::move(attempts), std::move(requests),
                  {deadline, PartialAnswerAfter(count, 0)});
  }
  const xrcm_port port = context_.domain.port();
  for (QpJob& job : *jobs) {
    if (job.qp && !job.in_init)
      job.outcome = job.qp.Modify(verbs::SendQpToInit(port.port_num, port.pkey_index));
  }
  context_.scheduler.mailbox()->Post([this, jobs] {
    for (QpJob& job : *jobs) OnQpInInit(job);
  });
}

void Connector::OnQpInInit(QpJob& job) {
  Connection& connection = *job.attempt.connection;
  if (!job.attempt.is_current()) return DestroyQp(std::move(job.qp));
  connection.send_qp = std::move(job.qp);
  connection.depth = std::move(job.depth);
  if (job.device_is_full) {
    connections_.Reset(connection);
    connection.WaitForTurn();
    spares_.StartDestroying();
    return turns_.AwaitAfterRefusal(connection, job.outcome.error());
  }
  if (!job.outcome) return FailAttempt(connection, job.outcome.error());
  if (connection.grant) to_move_to_rts_.push_back(job.attempt);
}

void Connector::AskAgainForGrants() {
  std::vector<Attempt> attempts;
  std::vector<ConnectionRequest> requests;
  Deadline latest;
  uint8_t rounds = UINT8_MAX;
  const auto send_batch = [&] {
    if (attempts.empty()) return;
    const Timeouts timeouts{latest, PartialAnswerAfter(attempts.size(), rounds)};
    RequestGrants(std::exchange(attempts, {}), std::exchange(requests, {}), timeouts);
  };
  for (const Attempt& attempt : std::exchange(to_ask_again_, {})) {
    if (!attempt.is_current()) continue;
    const Connection& connection = *attempt.connection;
    attempts.push_back(attempt);
    requests.push_back({context_.IdOf(connection), connection.send_qpn, connection.repairing});
    latest = std::max(latest, connection.deadline());
    rounds = std::min(rounds, connection.rounds);
    if (attempts.size() == protocol::kMaxBatch) send_batch();
  }
  send_batch();
}

void Connector::RequestGrants(std::vector<Attempt> attempts,
                              std::vector<ConnectionRequest> requests, Timeouts timeouts) {
  Daemon& daemon = context_.domain.daemon();
  auto done = [this, &daemon, mailbox = context_.scheduler.mailbox(),
               attempts = std::move(attempts), requests](std::vector<Result<Grant>> answers) {
    if (mailbox->Post([this, attempts, requests, answers = std::move(answers)] {
          for (size_t i = 0; i < attempts.size(); ++i)
            OnGrant(attempts[i], requests[i], answers[i]);
        })) {
      return;
    }
    // The endpoint is gone, and its Disconnect may have overtaken this call.
    std::vector<ConnectionId> ids;
    for (const ConnectionRequest& request : requests) ids.push_back(request.id);
    daemon.Disconnect(ids);
  };
  daemon.Connect(std::move(requests), timeouts, std::move(done));
}

void Connector::OnGrant(Attempt attempt, const ConnectionRequest& request,
                        const Result<Grant>& answer) {
  Connection& connection = *attempt.connection;
  if (!attempt.is_current()) {
    // The Disconnect that ended the attempt may have overtaken its Connect.
    if (answer.ok() || answer.code() == EINPROGRESS) to_disconnect_.push_back(request.id);
    return;
  }
  connection.send_qpn = request.send_qpn;
  if (answer.code() == EINPROGRESS) {
    if (connection.rounds < UINT8_MAX) ++connection.rounds;
    return to_ask_again_.push_back(attempt);
  }
  if (!answer) return FailAttempt(connection, answer.error());
  connection.grant = *answer;
  if (connection.send_qp) to_move_to_rts_.push_back(attempt);
}

// Each is a job of its own, because on RoCE the move to RTR can wait a second for a neighbour.
void Connector::StartMoveToRts(const Attempt& attempt) {
  auto owned = std::make_shared<QpJob>(QpJob{.attempt = attempt,
                                             .grant = *attempt.connection->grant,
                                             .qp = std::move(attempt.connection->send_qp)});
  context_.scheduler.RunVerbs([this, job = std::move(owned)] {
    const Grant& grant = job->grant;
    job->outcome = job->qp.Modify(verbs::SendQpToRtr(grant.path, grant.receiver));
    if (job->outcome) {
      job->outcome = job->qp.Modify(
          verbs::SendQpToRts(grant.path, grant.receiver.psn, context_.domain.qp_timeouts()));
    }
    context_.scheduler.mailbox()->Post([this, job] { OnQpInRts(*job); });
  });
}

void Connector::OnQpInRts(QpJob& job) {
  Connection& connection = *job.attempt.connection;
  if (!job.attempt.is_current()) return DestroyQp(std::move(job.qp));
  connection.send_qp = std::move(job.qp);
  if (!job.outcome) {
    const Error& error = job.outcome.error();
    return FailAttempt(connection,
                       {error.code, error.message + ". The path is " + job.grant.path_description +
                                        "; try `xrcctl peer ping`"});
  }
  connections_.Open(connection);
  if (std::exchange(connection.repairing, false)) {
    context_.domain.events().Push({.type = XRCM_EVENT_CONNECTION_REPAIRED,
                                   .endpoint = context_.handle,
                                   .address = {connection.node().c_str()}},
                                  "the connection to " + Quote(connection.node()) + " is repaired");
  }
  on_open_(connection);
}

void Connector::FailAttempt(Connection& connection, const Error& error) {
  Drop(connection);
  if (const std::optional<Milliseconds> pause = connection.RetryOrGiveUp(error)) {
    context_.scheduler.After(*pause, [this, &connection] { to_attempt_.push_back(&connection); });
  }
}

void Connector::YieldAttempt(Connection& connection) {
  DropForOthers(connection, /*evicted=*/false);
  connection.WaitForTurn();
  turns_.Await(connection);
}

void Connector::DropForOthers(Connection& connection, bool evicted) {
  auto qp = std::make_shared<verbs::SendQp>(connections_.Reset(connection));
  budget_.ReleaseUnused(connection);
  context_.scheduler.RunVerbs([this, qp, id = context_.IdOf(connection), evicted] {
    *qp = {};
    context_.domain.daemon().Disconnect({&id, 1}, evicted);
  });
}

void Connector::Drop(Connection& connection) {
  if (std::exchange(connection.evicted, false) && !context_.lost) {
    return DropForOthers(connection, /*evicted=*/true);
  }
  // The daemon has not heard of an attempt that has yet to begin.
  if (!context_.lost && connection.state() != Connection::State::kWanted) {
    to_disconnect_.push_back(context_.IdOf(connection));
  }
  DestroyQp(connections_.Reset(connection));
  budget_.ReleaseUnused(connection);
}

void Connector::DestroyQp(verbs::SendQp qp) {
  if (!qp) return;
  context_.scheduler.RunVerbs(
      [owned = std::make_shared<verbs::SendQp>(std::move(qp))] { *owned = {}; });
}

void Connector::DisconnectAll() noexcept {
  for (Connection& connection : connections_.all()) connection.send_qp = {};
  spares_.Close();
  if (context_.lost) return;
  try {
    for (const Connection& connection : connections_.all()) {
      if (connection.generation() != 0) to_disconnect_.push_back(context_.IdOf(connection));
    }
    context_.domain.daemon().Disconnect(to_disconnect_);
  } catch (const std::bad_alloc&) {
    // The receive QPs then stay until the domain is closed.
  }
}

}  // namespace xrcm::client
