#include "client/lib/endpoint/repairer.h"

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/endpoint/posting.h"
#include "verbs_core/transitions.h"

namespace xrcm::client {

void Repairer::StopPosts(Connection& connection, Connection::State state) {
  if (!connection.is_closing()) closing_.push_back(&connection);
  connection.StopPosts(state);
}

// The QP is left to finish. Moving it to ERR would turn true statuses into flushes.
void Repairer::Drain(Connection& connection, bool reconnect) {
  connection.reconnect = reconnect;
  if (connection.state() == Connection::State::kOpen) {
    StopPosts(connection, Connection::State::kDraining);
    ForceCompletion(connection, budget_);
    EndDrainedConnections();
  } else if (connection.is_being_made()) {
    connector_.Drop(connection);
  }
}

Status Repairer::Cut(Connection& connection) {
  const bool open = connection.state() == Connection::State::kOpen;
  if (!open && connection.state() != Connection::State::kDraining) {
    return Error{ENOTCONN, "cut: there is no working connection to " + Quote(connection.node())};
  }
  // The ring must end with a request that completes, whether it succeeds or is flushed.
  ForceCompletion(connection, budget_);
  XRCM_RETURN_IF_ERROR(connection.send_qp.Modify(verbs::ToError()));
  if (open) {
    connection.reconnect = true;
    ReportLost(connection, {ECANCELED, "this process has cut it"});
  }
  StopPosts(connection, Connection::State::kBroken);
  connection.verdicts.of_flushed = XRCM_VERDICT_CUT;
  EndDrainedConnections();
  return {};
}

void Repairer::EndDrainedConnections() {
  std::erase_if(closing_, [this](Connection* connection) {
    if (!connection->ring.empty()) return false;
    const bool again = connection->reconnect && connection->users != 0;
    connector_.Drop(*connection);
    if (again) connector_.RequestConnect(*connection, context_.domain.DeadlineIn());
    verdicts_.Offer(*connection);
    return true;
  });
}

void Repairer::ReportLost(Connection& connection, const Error& reason) {
  if (std::exchange(connection.repairing, true)) return;
  context_.domain.events().Push(
      {.type = XRCM_EVENT_CONNECTION_LOST,
       .error = reason.code,
       .endpoint = context_.handle,
       .address = {connection.node().c_str()}},
      "the connection to " + Quote(connection.node()) + " is lost: " + reason.message);
}

// This runs inside the fast path of a poll, which has no handler of its own for a lack of memory.
void Repairer::OnFailedRequest(Connection& connection, const ibv_wc& wc) try {
  if (connection.state() == Connection::State::kBroken) return verdicts_.OnFlushed(connection, wc);
  if (connection.state() == Connection::State::kOpen) {
    connection.reconnect = true;
    std::string cause = std::string("a request failed: ") + ibv_wc_status_str(wc.status);
    // Without librdmacm's route lookup, this is the first sign that the fabric does not connect the
    // two nodes.
    if (wc.status == IBV_WC_RETRY_EXC_ERR) {
      cause += ". The path is " + connection.grant->path_description + "; try `xrcctl peer ping`";
    }
    ReportLost(connection, {EIO, cause});
    // Silence may mean that the node has rebooted, and then no repair brings its queues back.
    if (!IsRefusal(wc.status)) context_.domain.RecheckQueues(&connection.node());
  }
  StopPosts(connection, Connection::State::kBroken);
  verdicts_.OnFirstFailure(connection, wc);
} catch (const std::bad_alloc&) {
  context_.scheduler.mailbox()->ReportOutOfMemory();
  throw;
}

void Repairer::OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason) {
  Connection* connection = connections_.Find(id.node);
  if (connection == nullptr || connection->generation() != id.generation) return;
  if (connection->state() == Connection::State::kConnecting) {
    // The event has overtaken the end of the attempt.
    return connector_.FailAttempt(
        *connection, {ECONNRESET, reason ? reason->message : "it was replaced at once"});
  }
  if (connection->state() != Connection::State::kOpen) return;
  const int code = reason ? reason->code : 0;
  if (reason) ReportLost(*connection, *reason);
  if (code == ECONNRESET) context_.domain.RecheckQueues(&connection->node());
  // If the domain there has ended, or an operator cut the connection, only a new post remakes it.
  Drain(*connection, code != ECONNRESET && code != ECONNABORTED);
}

void Repairer::OnResumed(const std::map<std::string, uint64_t>& generations, Deadline asked_at) {
  for (Connection& connection : connections_.all()) {
    // A grant that came later may be missing from the list.
    if (!connection.grant || connection.grant->received_at >= asked_at) continue;
    const auto found = generations.find(connection.node());
    if (found != generations.end() && found->second >= connection.generation()) continue;
    OnConnectionEnding(context_.IdOf(connection), Error{EIO, "it ended while the daemon was away"});
  }
}

void Repairer::OnPortUp() {
  for (Connection& connection : connections_.all()) {
    if (connection.failure() == nullptr || connection.users == 0) continue;
    connector_.RequestConnect(connection, context_.domain.DeadlineIn());
  }
}

void Repairer::OnDeviceLost() {
  for (Connection* connection : closing_) {
    if (connection->ring.empty()) continue;
    if (connection->state() != Connection::State::kBroken) {
      connection->StopPosts(Connection::State::kBroken);
      connection->verdicts.of_flushed = XRCM_VERDICT_UNKNOWN;
    }
    verdicts_.OnFlushed(*connection,
                        {.wr_id = reinterpret_cast<uintptr_t>(&connection->ring.newest()),
                         .status = IBV_WC_WR_FLUSH_ERR,
                         .qp_num = Value(connection->send_qpn)});
  }
  EndDrainedConnections();
  // No verdict may come after a poll has given the error.
  for (Connection& connection : connections_.all()) verdicts_.StopChecking(connection);
}

}  // namespace xrcm::client
