#include "client/lib/endpoint/verdicts.h"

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

void Verdicts::OnFirstFailure(Connection& connection, const ibv_wc& wc) {
  Slot* const failed = reinterpret_cast<Slot*>(wc.wr_id);
  // Requests finish in order, so the unsignalled ones before this have succeeded.
  connection.ring.tail = failed;
  OnFlushed(connection, wc);

  const bool refused = IsRefusal(wc.status);
  connection.verdicts.of_flushed = refused && StopsTheResponder(failed->opcode)
                                       ? XRCM_VERDICT_NOT_DELIVERED
                                       : XRCM_VERDICT_UNKNOWN;
  const Destination* destination = failed->destination;
  if (destination == nullptr) return;
  xrcm_verdict& verdict = connection.verdicts.withheld.back().verdict;
  if (!refused) {
    verdict = XRCM_VERDICT_UNKNOWN;
  } else if (destination->error != nullptr && destination->error->code == EPIPE) {
    verdict = XRCM_VERDICT_GONE;
  } else {
    CheckQueue(connection, *destination);
  }
}

void Verdicts::OnFlushed(Connection& connection, const ibv_wc& wc) {
  while (!connection.ring.empty()) {
    const Slot& slot = connection.ring.Pop();
    if (slot.destination != nullptr) {
      xrcm_completion& done = connection.verdicts.withheld.emplace_back();
      done = {wc, slot.destination, connection.verdicts.of_flushed};
      done.wc.wr_id = slot.wr_id;
      done.wc.opcode = CompletionOpcode(slot.opcode);
    }
    if (reinterpret_cast<uintptr_t>(&slot) == wc.wr_id) break;
  }
}

// A refusal looks the same whether the queue has gone or the request was bad.
void Verdicts::CheckQueue(Connection& connection, const Destination& destination) {
  const uint64_t generation = connection.verdicts.checking = connection.generation();
  const QueueId queue{&connection.node(), destination.incarnation};
  Domain& domain = context_.domain;
  domain.daemon().CheckQueue({*queue.node, destination.key}, queue.incarnation, domain.DeadlineIn(),
                             [this, &domain, mailbox = context_.scheduler.mailbox(), &connection,
                              generation, queue](bool gone) {
                               if (gone) domain.watchlist().ReportGone(queue);
                               mailbox->Post([this, &connection, generation, gone] {
                                 if (connection.verdicts.checking == generation)
                                   OnChecked(connection, gone);
                               });
                             });
}

void Verdicts::OnQueueGone(Connection& connection, uint64_t incarnation) {
  if (connection.verdicts.checking == 0) return;
  const auto* first = static_cast<Destination*>(connection.verdicts.withheld.front().destination);
  if (first->incarnation == incarnation) OnChecked(connection, true);
}

void Verdicts::StopChecking(Connection& connection) {
  if (connection.verdicts.checking != 0) OnChecked(connection, false);
}

void Verdicts::OnChecked(Connection& connection, bool gone) {
  connection.verdicts.checking = 0;
  connection.verdicts.withheld.front().verdict = gone ? XRCM_VERDICT_GONE : XRCM_VERDICT_REJECTED;
  if (connection.state() != Connection::State::kBroken) Offer(connection);
}

void Verdicts::Offer(Connection& connection) {
  if (connection.verdicts.checking != 0) return;
  for (const xrcm_completion& done : std::exchange(connection.verdicts.withheld, {}))
    SetAside(done);
}

void Verdicts::SetAside(const xrcm_completion& done) {
  ready_.push_back(done);
  if (done.destination == nullptr) return;
  Connection& connection = *static_cast<Destination*>(done.destination)->connection;
  ++connection.verdicts.untaken;
  if (done.verdict != XRCM_VERDICT_DELIVERED) ++connection.verdicts.untaken_failures;
}

void Verdicts::DropReceivesOf(verbs::Srqn destroyed) {
  std::erase_if(ready_, [destroyed](const xrcm_completion& done) {
    return done.destination == nullptr && done.wc.status == IBV_WC_SUCCESS &&
           (done.wc.opcode & IBV_WC_RECV) != 0 && done.wc.src_qp == Value(destroyed);
  });
}

int Verdicts::Take(xrcm_completion* out, int max) {
  int count = 0;
  for (; count < max && !ready_.empty(); ++count) {
    out[count] = ready_.front();
    ready_.pop_front();
    if (out[count].destination == nullptr) continue;
    Connection& connection = *static_cast<Destination*>(out[count].destination)->connection;
    --connection.verdicts.untaken;
    if (out[count].verdict != XRCM_VERDICT_DELIVERED && --connection.verdicts.untaken_failures == 0)
      on_failures_taken_(connection);
  }
  return count;
}

}  // namespace xrcm::client
