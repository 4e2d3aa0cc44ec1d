#include "client/lib/endpoint/posting.h"

#include "base/error.h"
#include "base/escape.h"
#include "client/lib/boundary.h"

namespace xrcm::client {

int OnDeviceRefusal(Slot* first, int result) noexcept try {
  const int code = ErrnoOf(result);
  Connection& connection = *first->destination->connection;
  connection.ring.head = connection.ring.limit = first;
  return Report(SystemError(
      code, "post to " + Quote(connection.node()),
      code == EIO ? "The device has failed or was removed"
                  : "Check the request's opcode, and its sizes against the endpoint's max_sge and "
                    "max_inline"));
} catch (const std::exception&) {
  return ReportException();
}

[[gnu::flatten]] int PostList(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr,
                              CqBudget& budget) {
  Connection& connection = *destination.connection;
  Ring& ring = connection.ring;

  size_t length = 0;
  for (ibv_send_wr* at = wr; at != nullptr && length <= connection.depth.entries(); at = at->next)
    ++length;
  const bool within_run = length <= static_cast<size_t>(ring.limit - ring.head);
  const size_t count = within_run ? length : budget.MakeRoom(connection, length);
  if (count == 0) return EAGAIN;
  connection.posted_slowly = true;
  connection.post_waits = false;

  ibv_send_wr* last = wr;
  Slot* slot = nullptr;
  for (size_t i = 0; i < count; ++i) {
    if (i != 0) last = last->next;
    slot = &ring.Push();
    RecordRequest(*slot, destination, *last);
  }
  if (!within_run) {
    slot->flags |= Slot::kForced;
    last->send_flags |= IBV_SEND_SIGNALED;
    budget.ReserveRun(connection);
  }
  ibv_send_wr* const rest = std::exchange(last->next, nullptr);
  const int result = ibv_post_send(connection.qp, wr, bad_wr);
  Slot* const refused = result == 0 ? nullptr : reinterpret_cast<Slot*>((*bad_wr)->wr_id);
  for (ibv_send_wr* at = wr; at != nullptr; at = at->next) {
    at->wr_id = reinterpret_cast<const Slot*>(at->wr_id)->wr_id;
  }
  last->send_flags = slot->flags & ~Slot::kForced;
  last->next = rest;
  if (result != 0) return OnDeviceRefusal(refused, result);
  if (rest == nullptr) return 0;
  *bad_wr = rest;
  return EAGAIN;
}

void ForceCompletion(Connection& connection, CqBudget& budget) {
  Ring& ring = connection.ring;
  if (ring.empty() || ring.newest().completes()) return;
  // A write to a queue that is gone would break the QP, so another queue is taken if there is one.
  const Destination* target = ring.newest().destination;
  for (const auto& [key, other] : connection.destinations) {
    if (target->phase() != Destination::Phase::kFailed) break;
    if (other->open()) target = other;
  }
  Slot& slot = ring.Push();
  slot = {.opcode = IBV_WR_RDMA_WRITE, .flags = Slot::kForced};
  ibv_send_wr wr{.wr_id = reinterpret_cast<uintptr_t>(&slot),
                 .opcode = IBV_WR_RDMA_WRITE,
                 .send_flags = IBV_SEND_SIGNALED,
                 .qp_type = {.xrc = {target->srqn}}};
  ibv_send_wr* bad = nullptr;
  if (ibv_post_send(connection.qp, &wr, &bad) != 0) ring.head = &slot;
  budget.ReleaseUnused(connection);
}

}  // namespace xrcm::client
