#include "verbs_core/transitions.h"

#include <cstdlib>
#include <iterator>
#include <optional>

namespace xrcm::verbs {
namespace {

// In the order of their bits.
constexpr const char* kMaskNames[] = {"STATE",
                                      "CUR_STATE",
                                      "EN_SQD_ASYNC_NOTIFY",
                                      "ACCESS_FLAGS",
                                      "PKEY_INDEX",
                                      "PORT",
                                      "QKEY",
                                      "AV",
                                      "PATH_MTU",
                                      "TIMEOUT",
                                      "RETRY_CNT",
                                      "RNR_RETRY",
                                      "RQ_PSN",
                                      "MAX_QP_RD_ATOMIC",
                                      "ALT_PATH",
                                      "MIN_RNR_TIMER",
                                      "SQ_PSN",
                                      "MAX_DEST_RD_ATOMIC",
                                      "PATH_MIG_STATE",
                                      "CAP",
                                      "DEST_QPN"};
static_assert(1 << (std::size(kMaskNames) - 1) == IBV_QP_DEST_QPN);

std::string MaskNames(unsigned mask) {
  std::string names;
  for (size_t bit = 0; mask != 0; ++bit, mask >>= 1) {
    if ((mask & 1) == 0) continue;
    if (!names.empty()) names += ", ";
    names += bit < std::size(kMaskNames) ? std::string("IBV_QP_") + kMaskNames[bit]
                                         : "bit " + std::to_string(bit);
  }
  return names;
}

// The bits that belong to one role. The kernel drops them for an XRC QP of the other role.
constexpr int kRequester = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
constexpr int kResponder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

struct Masks {
  int required = 0;
  int optional = 0;
};

// The table for RC, from which those of the two XRC types follow by dropping a role.
std::optional<Masks> MasksFor(ibv_qp_state from, ibv_qp_state to) {
  constexpr int kInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  constexpr int kRunning = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS |
                           IBV_QP_PATH_MIG_STATE | IBV_QP_MIN_RNR_TIMER;
  constexpr struct {
    ibv_qp_state from, to;
    Masks masks;
  } kRows[] = {
      {IBV_QPS_RESET, IBV_QPS_INIT, {kInit, 0}},
      {IBV_QPS_INIT, IBV_QPS_INIT, {0, kInit}},
      {IBV_QPS_INIT,
       IBV_QPS_RTR,
       {IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | kResponder,
        IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX}},
      {IBV_QPS_RTR, IBV_QPS_RTS, {IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | kRequester, kRunning}},
      {IBV_QPS_RTS, IBV_QPS_RTS, {0, kRunning}},
      {IBV_QPS_RTS, IBV_QPS_SQD, {0, IBV_QP_EN_SQD_ASYNC_NOTIFY}},
      {IBV_QPS_SQD, IBV_QPS_RTS, {0, kRunning}},
      {IBV_QPS_SQD,
       IBV_QPS_SQD,
       {0, kInit | IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE |
               kRequester | kResponder}},
      {IBV_QPS_SQE, IBV_QPS_RTS, {}},
  };
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};
  for (const auto& row : kRows) {
    if (row.from == from && row.to == to) return row.masks;
  }
  return std::nullopt;
}

}  // namespace

Psn RandomPsn() { return Psn{arc4random() & kMaxNumber}; }

QpChange ReceiveQpToInit(const Port& port) {
  // mlx5 refuses the atomic flag where the firmware has no atomics.
  return QpChange(IBV_QPS_INIT)
      .PortNumber(port.number)
      .PkeyIndex(port.pkey_index)
      .Access(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
              (port.atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0));
}

QpChange ReceiveQpToRtr(const Path& path, const RemoteQp& sender, const Timers& timers) {
  return QpChange(IBV_QPS_RTR)
      .AddressVector(path.ah_attr)
      .PathMtu(path.mtu)
      .DestQpn(sender.qpn)
      .RqPsn(sender.psn)
      .MaxDestRdAtomic(path.max_dest_rd_atomic)
      .MinRnrTimer(timers.min_rnr_timer);
}

QpChange SendQpToInit(uint8_t port, uint16_t pkey_index) {
  // Nothing is ever requested of a send QP.
  return QpChange(IBV_QPS_INIT).PortNumber(port).PkeyIndex(pkey_index).Access(0);
}

QpChange SendQpToRtr(const Path& path, const RemoteQp& receiver) {
  // The table demands a receive PSN, though no request will arrive to be checked against it.
  return QpChange(IBV_QPS_RTR)
      .AddressVector(path.ah_attr)
      .PathMtu(path.mtu)
      .DestQpn(receiver.qpn)
      .RqPsn(receiver.psn);
}

QpChange SendQpToRts(const Path& path, Psn first, const Timers& timers) {
  return QpChange(IBV_QPS_RTS)
      .SqPsn(first)
      .AckTimeout(timers.ack_timeout)
      .RetryCount(timers.retry_count)
      .RnrRetry(timers.rnr_retry)
      .MaxRdAtomic(path.max_rd_atomic);
}

const char* ToString(ibv_qp_state state) {
  constexpr const char* kNames[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  return static_cast<size_t>(state) < std::size(kNames) ? kNames[state] : "UNKNOWN";
}

std::string ExplainRefusal(ibv_qp_type type, ibv_qp_state from, const QpChange& change) {
  const ibv_qp_state to = change.mask() & IBV_QP_STATE ? change.attr().qp_state : from;
  const std::optional<Masks> masks = MasksFor(from, to);
  if (!masks) return std::string("a QP cannot go from ") + ToString(from) + " to " + ToString(to);

  const int dropped = type == IBV_QPT_XRC_SEND   ? kResponder
                      : type == IBV_QPT_XRC_RECV ? kRequester
                                                 : 0;
  const int missing = masks->required & ~dropped & ~change.mask();
  const int extra = change.mask() & ~(masks->required | masks->optional | dropped | IBV_QP_STATE);
  if (missing == 0 && extra == 0) return "";
  std::string why = "the mask";
  if (missing != 0) why += " lacks " + MaskNames(missing) + (extra != 0 ? " and" : "");
  if (extra != 0) why += " must not have " + MaskNames(extra);
  return why;
}

}  // namespace xrcm::verbs
