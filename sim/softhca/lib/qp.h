// The two kinds of QP handle. qp.cc has their verbs, and work_builder.cc the ibv_wr_* calls.

#ifndef SIM_SOFTHCA_LIB_QP_H_
#define SIM_SOFTHCA_LIB_QP_H_

#include <infiniband/verbs.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "sim/softhca/lib/context.h"
#include "sim/softhca/lib/receive_queue.h"
#include "sim/softhca/lib/send_queue.h"

namespace softhca {

// A handle on an XRC receive QP, which has no queues.
struct SharedQp : Object, ibv_qp {
  void Fill(ibv_async_event& event) override { event.element.qp = this; }

  bool opened;  // By ibv_open_qp.
};

// An RC or XRC send QP.
struct WorkQp : Object, ibv_qp_ex {
  static WorkQp& Of(ibv_qp* qp) { return *static_cast<WorkQp*>(reinterpret_cast<ibv_qp_ex*>(qp)); }
  void Fill(ibv_async_event& event) override { event.element.qp = &qp_base; }

  ibv_qp_cap cap;
  int signal_all;
  std::atomic<uint32_t> serial;
  std::optional<SendQueue> sends;
  std::optional<ReceiveQueue> receives;  // For RC without an SRQ.
  uint32_t sink;                         // For RC.

  // Held from ibv_wr_start to the end of the batch.
  std::mutex building;
  std::list<StoredRequest> batch;
};

Object& ObjectOf(ibv_qp* qp);

// The send_ops_flags that InstallWorkBuilder serves.
inline constexpr uint64_t kSendOps =
    IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND |
    IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
void InstallWorkBuilder(ibv_qp_ex& calls);

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_QP_H_
