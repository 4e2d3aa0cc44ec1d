// Changes to a QP, as values, and a named one for each step of a connection. No verbs calls.
#ifndef VERBS_CORE_TRANSITIONS_H_
#define VERBS_CORE_TRANSITIONS_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>

#include "verbs_core/numbers.h"
#include "verbs_core/path.h"
#include "verbs_core/rail_spec.h"

namespace xrcm::verbs {

// The arguments of ibv_modify_qp. Each setter fills a field and sets its bit in the mask.
class QpChange {
 public:
  explicit QpChange(ibv_qp_state state) { Set(IBV_QP_STATE, attr_.qp_state, state); }
  // A caller's own attributes, which pass through untouched.
  QpChange(const ibv_qp_attr& attr, int mask) : attr_(attr), mask_(mask) {}

  QpChange& PortNumber(uint8_t v) { return Set(IBV_QP_PORT, attr_.port_num, v); }
  QpChange& PkeyIndex(uint16_t v) { return Set(IBV_QP_PKEY_INDEX, attr_.pkey_index, v); }
  QpChange& Access(unsigned v) { return Set(IBV_QP_ACCESS_FLAGS, attr_.qp_access_flags, v); }
  QpChange& AddressVector(const ibv_ah_attr& v) { return Set(IBV_QP_AV, attr_.ah_attr, v); }
  QpChange& PathMtu(ibv_mtu v) { return Set(IBV_QP_PATH_MTU, attr_.path_mtu, v); }
  QpChange& DestQpn(Qpn v) { return Set(IBV_QP_DEST_QPN, attr_.dest_qp_num, Value(v)); }
  QpChange& RqPsn(Psn v) { return Set(IBV_QP_RQ_PSN, attr_.rq_psn, Value(v)); }
  QpChange& SqPsn(Psn v) { return Set(IBV_QP_SQ_PSN, attr_.sq_psn, Value(v)); }
  QpChange& MaxRdAtomic(uint8_t v) { return Set(IBV_QP_MAX_QP_RD_ATOMIC, attr_.max_rd_atomic, v); }
  QpChange& MaxDestRdAtomic(uint8_t v) {
    return Set(IBV_QP_MAX_DEST_RD_ATOMIC, attr_.max_dest_rd_atomic, v);
  }
  QpChange& MinRnrTimer(uint8_t v) { return Set(IBV_QP_MIN_RNR_TIMER, attr_.min_rnr_timer, v); }
  QpChange& AckTimeout(uint8_t v) { return Set(IBV_QP_TIMEOUT, attr_.timeout, v); }
  QpChange& RetryCount(uint8_t v) { return Set(IBV_QP_RETRY_CNT, attr_.retry_cnt, v); }
  QpChange& RnrRetry(uint8_t v) { return Set(IBV_QP_RNR_RETRY, attr_.rnr_retry, v); }

  const ibv_qp_attr& attr() const { return attr_; }
  int mask() const { return mask_; }
  bool MovesTo(ibv_qp_state state) const {
    return (mask_ & IBV_QP_STATE) != 0 && attr_.qp_state == state;
  }

 private:
  template <typename T>
  QpChange& Set(int bit, T& field, const T& value) {
    field = value;
    mask_ |= bit;
    return *this;
  }

  ibv_qp_attr attr_{};
  int mask_ = 0;
};

// The other end of a connection. `psn` numbers the first packet in the connection's one direction,
// so both ends give the same value, whichever of them drew it.
struct RemoteQp {
  Qpn qpn{};
  Psn psn{};
};

// Unpredictable, so that a late packet for an earlier QP of the same number is dropped.
Psn RandomPsn();

// Allows remote writes and reads, and atomics where the device has them. Also for an RC QP.
QpChange ReceiveQpToInit(const Port& port);
// A receive QP works from RTR on; it never needs RTS. Also for an RC QP.
QpChange ReceiveQpToRtr(const Path& path, const RemoteQp& sender, const Timers& timers);

// Needs nothing from the peer, so it can overlap the handshake.
QpChange SendQpToInit(uint8_t port, uint16_t pkey_index);
QpChange SendQpToRtr(const Path& path, const RemoteQp& receiver);
// Also for an RC QP.
QpChange SendQpToRts(const Path& path, Psn first, const Timers& timers);

// Stops a QP and flushes its requests. Not allowed from RESET.
inline QpChange ToError() { return QpChange(IBV_QPS_ERR); }
inline QpChange ToReset() { return QpChange(IBV_QPS_RESET); }

// "RTR".
const char* ToString(ibv_qp_state state);

// Why the kernel would reject `change` on a QP in state `from`, such as "the mask lacks
// IBV_QP_RQ_PSN", or "" if it would not. For explaining an EINVAL, not for predicting one.
std::string ExplainRefusal(ibv_qp_type type, ibv_qp_state from, const QpChange& change);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_TRANSITIONS_H_
