// Puts requests into a connection's ring and on its QP. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_POSTING_H_
#define CLIENT_LIB_ENDPOINT_POSTING_H_

#include <cstddef>
#include <cstring>
#include <utility>

#include "client/lib/endpoint/cq_budget.h"

namespace xrcm::client {

// Keeps the request in `slot`, and addresses it. The caller puts `wr_id` back after the post.
inline void RecordRequest(Slot& slot, Destination& destination, ibv_send_wr& wr) {
  slot.wr_id = std::exchange(wr.wr_id, reinterpret_cast<uintptr_t>(&slot));
  slot.destination = &destination;
  static_assert(offsetof(ibv_send_wr, send_flags) == offsetof(ibv_send_wr, opcode) + 4);
  std::memcpy(reinterpret_cast<char*>(&slot) + offsetof(Slot, opcode),
              reinterpret_cast<char*>(&wr) + offsetof(ibv_send_wr, opcode), 8);
  wr.qp_type.xrc.remote_srqn = destination.srqn;
}

// Takes `first` and the slots after it back out of the ring, and gives the errno.
[[gnu::cold, gnu::noinline]] int OnDeviceRefusal(Slot* first, int result) noexcept;

// As xrcm_post, for a list or for a request past the connection's run. The destination is open.
// A request that begins a run is signalled, so a full ring always holds one that will complete.
int PostList(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr, CqBudget& budget);

// The device says nothing of an unsignalled request that succeeded. If the ring ends with one, this
// posts a signalled empty write behind it.
void ForceCompletion(Connection& connection, CqBudget& budget);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_POSTING_H_
