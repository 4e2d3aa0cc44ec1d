// Queue pairs. handle.h has the rules of ownership; Modify and Query write the state that
// libibverbs caches, so one thread at a time calls them on any one QP.
#ifndef VERBS_CORE_QP_H_
#define VERBS_CORE_QP_H_

#include <infiniband/verbs.h>

#include <cstdint>

#include "verbs_core/context.h"
#include "verbs_core/cq.h"
#include "verbs_core/handle.h"
#include "verbs_core/memory.h"
#include "verbs_core/numbers.h"
#include "verbs_core/transitions.h"
#include "verbs_core/xrc.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

// The results of ibv_query_qp.
struct QpAttributes {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
};

// Every bit of ibv_qp_attr_mask up to DEST_QPN, but for QKEY, which connected QPs lack.
inline constexpr int kAllAttributes = (2 * IBV_QP_DEST_QPN - 1) & ~IBV_QP_QKEY;

class Qp : public Handle<ibv_qp> {
 public:
  Qp() = default;

  Qpn qpn() const { return Qpn{get()->qp_num}; }
  // On RoCE the move to RTR waits for the neighbour's MAC address, for up to a second.
  Status Modify(const QpChange& change);
  // Reads all attributes from the device, whatever the mask; the cached state is refreshed if it
  // has IBV_QP_STATE. A receive QP reports one send request of one element, and no other capacity.
  Result<QpAttributes> Query(int mask = kAllAttributes);
  // From the device.
  Result<ibv_qp_state> State();
  // As this handle last set or read it, which misses what errors and other handles have done.
  ibv_qp_state cached_state() const { return get()->state; }

 protected:
  using Handle::Handle;
};

struct SendQpOptions {
  uint32_t depth = 0;
  uint32_t max_sge = 1;
  uint32_t max_inline = 0;
  bool signal_all = false;
  void* user_context = nullptr;
};

// XRC_SEND. It has no receive queue.
class SendQp : public Qp {
 public:
  SendQp() = default;
  // EINVAL for sizes past the device's limits.
  static Result<SendQp> Create(const Context& context, const Pd& pd, const Cq& cq,
                               const SendQpOptions& options);

  // At least what was asked for.
  const ibv_qp_cap& capacities() const { return capacities_; }

 private:
  using Qp::Qp;

  ibv_qp_cap capacities_{};
};

// XRC_RECV, through the handle that created it: the only one that gets its events.
class ReceiveQp : public Qp {
 public:
  ReceiveQp() = default;
  static Result<ReceiveQp> Create(const XrcDomain& domain, void* user_context = nullptr);

 private:
  using Qp::Qp;
};

// XRC_RECV, through ibv_open_qp. mlx5 crashes when such a handle is destroyed or moved to RESET,
// so this type can do neither: its hold on the QP ends with the last copy of its context's cmd_fd,
// and until then its XrcDomain can only be abandoned. It gets no events; poll State().
// libibverbs never frees the provider's small record of the handle.
class OpenedReceiveQp {
 public:
  OpenedReceiveQp() = default;
  // EINVAL unless `qpn` is a receive QP of this domain. EOPNOTSUPP if the device cannot adopt.
  static Result<OpenedReceiveQp> Open(const XrcDomain& domain, Qpn qpn);

  explicit operator bool() const { return static_cast<bool>(qp_); }
  Qpn qpn() const { return qp_.qpn(); }
  // As in Qp, but EOPNOTSUPP for a move to RESET.
  Status Modify(const QpChange& change);
  Result<QpAttributes> Query(int mask = kAllAttributes) { return qp_.Query(mask); }
  Result<ibv_qp_state> State() { return qp_.State(); }
  ibv_qp_state cached_state() const { return qp_.cached_state(); }

 private:
  struct Unowned : Qp {
    explicit Unowned(ibv_qp* qp = nullptr) : Qp(qp, Ownership::kBorrowed) {}
  };

  Unowned qp_;
};

// A reliable connection, for probing the fabric. It takes the transitions of both XRC roles:
// ReceiveQpToInit, ReceiveQpToRtr, and SendQpToRts if it is to send.
class RcQp : public Qp {
 public:
  RcQp() = default;
  // `depth` is that of both queues, and `cq` serves both.
  static Result<RcQp> Create(const Context& context, const Pd& pd, const Cq& cq, uint32_t depth);

 private:
  using Qp::Qp;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_QP_H_
