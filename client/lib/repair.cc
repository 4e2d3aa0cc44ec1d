// The part of Endpoint that ends connections: it drains them, gives their failed requests a
// verdict, and asks for the next generation.
#include <algorithm>

#include "base/escape.h"
#include "client/lib/endpoint.h"

namespace xrcm::client {
namespace {

// What the completion would have said. A device fills in no opcode for a failure.
ibv_wc_opcode CompletionOpcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    default:
      return IBV_WC_SEND;
  }
}

// A responder runs nothing behind a send or a write that it refused. It may have run ahead of a
// read or an atomic, which it can refuse when that is sent again after a lost response.
bool StopsTheResponder(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE ||
         opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

}  // namespace

void Endpoint::StopPosts(Connection& connection, Connection::State state) {
  if (connection.state == Connection::State::kOpen) {
    for (const auto& [key, destination] : connection.destinations) destination->Close();
    closing_.push_back(&connection);
  }
  connection.state = state;
}

// The QP is left to finish. Moving it to ERR would turn true statuses into flushes.
void Endpoint::Drain(Connection& connection, bool reconnect) {
  using enum Connection::State;
  connection.reconnect = reconnect;
  if (connection.state == kOpen) {
    StopPosts(connection, kDraining);
    RequestCompletion(connection);
    RetireDrained();
  } else if (connection.state == kWanted || connection.state == kConnecting) {
    Drop(connection);
  }
}

void Endpoint::RetireDrained() {
  std::erase_if(closing_, [this](Connection* connection) {
    if (!connection->ring.empty()) return false;
    const bool again = connection->reconnect && connection->in_use != 0;
    Drop(*connection);
    if (again) Want(*connection, domain_.DeadlineIn());
    OfferVerdicts(*connection);
    return true;
  });
}

void Endpoint::ReportLost(Connection& connection, const Error& reason) {
  if (std::exchange(connection.repairing, true)) return;
  domain_.events().Push(
      {.type = XRCM_EVENT_CONNECTION_LOST,
       .error = reason.code,
       .endpoint = this,
       .address = {connection.node->c_str()}},
      "the connection to " + Quote(*connection.node) + " is lost: " + reason.message);
}

void Endpoint::OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason) {
  using enum Connection::State;
  const auto found = connections_.find(id.node);
  if (found == connections_.end() || found->second.generation != id.generation) return;
  Connection& connection = found->second;
  if (connection.state == kConnecting) {
    // The event has overtaken the end of the attempt.
    return OnAttemptFailed(connection,
                           {ECONNRESET, reason ? reason->message : "it was replaced at once"});
  }
  if (connection.state != kOpen) return;
  const int code = reason ? reason->code : 0;
  if (reason) ReportLost(connection, *reason);
  if (code == ECONNRESET) domain_.Recheck(connection.node);
  // After the end of the domain there, or an operator's command, only a new post connects again.
  Drain(connection, code != ECONNRESET && code != ECONNABORTED);
}

void Endpoint::OnResumed(const std::map<std::string, uint64_t>& generations, Deadline asked_at) {
  for (auto& [node, connection] : connections_) {
    if (!connection.grant || connection.grant->received_at >= asked_at) continue;
    const auto found = generations.find(node);
    if (found != generations.end() && found->second >= connection.generation) continue;
    OnConnectionEnding(IdOf(connection), Error{EIO, "it ended while the daemon was away"});
  }
}

void Endpoint::OnPortUp() {
  for (auto& [node, connection] : connections_) {
    if (connection.failure && connection.in_use != 0) Want(connection, domain_.DeadlineIn());
  }
}

void Endpoint::OnDeviceLost() {
  EmptyCq();
  device_lost_ = true;
  for (Connection* connection : closing_) {
    if (connection->ring.empty()) continue;
    if (connection->state != Connection::State::kBroken) {
      connection->state = Connection::State::kBroken;
      connection->verdict_of_flushed = XRCM_VERDICT_UNKNOWN;
    }
    OnFailedRequest(*connection, {.wr_id = reinterpret_cast<uintptr_t>(&connection->ring.newest()),
                                  .status = IBV_WC_WR_FLUSH_ERR,
                                  .qp_num = Value(connection->send_qpn)});
  }
  RetireDrained();
  // No verdict may come after a poll has given the error.
  for (auto& [node, connection] : connections_) {
    if (connection.checking != 0) OnChecked(connection, false);
  }
}

void Endpoint::OnFailedRequest(Connection& connection, const ibv_wc& wc) {
  Slot* const failed = reinterpret_cast<Slot*>(wc.wr_id);
  const bool first = connection.state != Connection::State::kBroken;
  // Requests finish in order, so the unsignalled ones before the first failure have succeeded.
  if (first) connection.ring.tail = failed;
  while (!connection.ring.empty()) {
    const Slot& slot = connection.ring.Pop();
    if (slot.destination != nullptr) {
      xrcm_completion& done = connection.held.emplace_back();
      done = {wc, slot.destination, connection.verdict_of_flushed};
      done.wc.wr_id = slot.wr_id;
      done.wc.opcode = CompletionOpcode(slot.opcode);
    }
    if (&slot == failed) break;
  }
  if (first) JudgeFirstFailure(connection, *failed, wc);
}

void Endpoint::JudgeFirstFailure(Connection& connection, const Slot& slot, const ibv_wc& wc) {
  const bool was_open = connection.state == Connection::State::kOpen;
  if (was_open) {
    connection.reconnect = true;
    std::string cause = std::string("a request failed: ") + ibv_wc_status_str(wc.status);
    // Where no route is resolved, this is the first sign of a fabric that does not join the nodes.
    if (wc.status == IBV_WC_RETRY_EXC_ERR) {
      cause += ". The path is " + connection.grant->path_description + "; try `xrcctl peer ping`";
    }
    ReportLost(connection, {EIO, cause});
  }
  StopPosts(connection, Connection::State::kBroken);

  const bool refused = wc.status == IBV_WC_REM_INV_REQ_ERR || wc.status == IBV_WC_REM_ACCESS_ERR;
  connection.verdict_of_flushed =
      refused && StopsTheResponder(slot.opcode) ? XRCM_VERDICT_NOT_DELIVERED : XRCM_VERDICT_UNKNOWN;
  // Silence may be a node that has rebooted, which no repair would bring back.
  if (!refused && was_open) domain_.Recheck(connection.node);
  const Destination* destination = slot.destination;
  if (destination == nullptr) return;
  xrcm_verdict& verdict = connection.held.back().verdict;
  if (!refused) {
    verdict = XRCM_VERDICT_UNKNOWN;
  } else if (destination->error != nullptr && destination->error->code == EPIPE) {
    verdict = XRCM_VERDICT_GONE;
  } else {
    const uint64_t generation = connection.checking = connection.generation;
    const QueueId queue{connection.node, destination->incarnation};
    domain_.daemon().CheckQueue(
        {*queue.node, destination->key}, queue.incarnation, domain_.DeadlineIn(),
        [&domain = domain_, mailbox = mailbox_, &connection, generation, queue](bool gone) {
          if (gone) domain.watchlist().ReportGone(queue);
          mailbox->Post([&connection, generation, gone](Endpoint& self) {
            if (connection.checking == generation) self.OnChecked(connection, gone);
          });
        });
  }
}

void Endpoint::OnChecked(Connection& connection, bool gone) {
  connection.checking = 0;
  connection.held.front().verdict = gone ? XRCM_VERDICT_GONE : XRCM_VERDICT_REJECTED;
  if (connection.state != Connection::State::kBroken) OfferVerdicts(connection);
}

void Endpoint::OfferVerdicts(Connection& connection) {
  if (connection.checking != 0) return;
  verdicts_.insert(verdicts_.end(), connection.held.begin(), connection.held.end());
  connection.untaken += connection.held.size();
  connection.held = {};
}

int Endpoint::TakeVerdicts(xrcm_completion* out, int max) {
  int count = 0;
  for (; count < max && !verdicts_.empty(); ++count) {
    out[count] = verdicts_.front();
    verdicts_.pop_front();
    if (out[count].destination == nullptr) continue;
    Connection& connection = *static_cast<Destination*>(out[count].destination)->connection;
    if (--connection.untaken == 0) AdmitAll(connection);
  }
  return count;
}

}  // namespace xrcm::client
