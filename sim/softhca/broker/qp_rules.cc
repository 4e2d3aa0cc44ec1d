#include "sim/softhca/broker/qp_rules.h"

#include <cerrno>
#include <optional>

#include "sim/softhca/common/address.h"

namespace softhca {
namespace {

constexpr int kResponderBits = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kRequesterBits = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;

struct Masks {
  int required = 0;
  int optional = 0;
};

// RC's row of the table. Those of XRC are the same, less the bits that EffectiveMask drops.
// mlx5 refuses RTS to SQD, so neither SQD nor SQE is ever reached.
std::optional<Masks> Transition(ibv_qp_state from, ibv_qp_state to) {
  constexpr int kInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  constexpr int kRts = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS |
                       IBV_QP_PATH_MIG_STATE | IBV_QP_MIN_RNR_TIMER;
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) return Masks{.required = kInit};
  if (from == IBV_QPS_INIT && to == IBV_QPS_INIT) return Masks{.optional = kInit};
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return Masks{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | kResponderBits,
                 IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX};
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    return Masks{IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | kRequesterBits, kRts};
  }
  if (from == IBV_QPS_RTS && to == IBV_QPS_RTS) return Masks{.optional = kRts};
  return std::nullopt;
}

int CheckPath(FabricRecord& fabric, const DeviceRecord& device, const ibv_ah_attr& path) {
  if (path.port_num != kPort) return EINVAL;
  if (path.is_global == 0) return fabric.link == Link::kRoce ? EINVAL : 0;
  if (path.grh.sgid_index >= kGidTableLength) return EINVAL;
  const std::optional<Gid> source = GidAt(fabric, device, path.grh.sgid_index);
  if (!source) return ENODATA;
  if (fabric.link == Link::kInfiniBand) return 0;

  // Linux now needs the destination's MAC address. A link-local RoCE v1 GID spells it out.
  if (IsIpv4(source->value) != IsIpv4(path.grh.dgid)) return EINVAL;
  if (source->type == IBV_GID_TYPE_ROCE_V1 && path.grh.dgid.raw[0] == 0xfe) return 0;
  if (!device.up) return ENETUNREACH;
  return Route(fabric, device, path) != nullptr ? 0 : ETIMEDOUT;
}

}  // namespace

int EffectiveMask(ibv_qp_type type, int mask) {
  if (type == IBV_QPT_XRC_SEND) return mask & ~kResponderBits;
  if (type == IBV_QPT_XRC_RECV) return mask & ~kRequesterBits;
  return mask;
}

int CheckModify(FabricRecord& fabric, const DeviceRecord& device, const QpRecord& qp,
                const ibv_qp_attr& attr, int mask) {
  const auto has = [mask](int bit) { return (mask & bit) != 0; };
  if (has(~(2 * IBV_QP_DEST_QPN - 1))) return EOPNOTSUPP;  // Past the standard bits.
  const auto state = static_cast<ibv_qp_state>(qp.status.load().state);
  if (has(IBV_QP_CUR_STATE) && attr.cur_qp_state != state) return EINVAL;
  const std::optional<Masks> masks = Transition(state, has(IBV_QP_STATE) ? attr.qp_state : state);
  if (!masks) return EINVAL;
  const int required = EffectiveMask(qp.type, masks->required);
  if ((mask & required) != required || has(~(required | masks->optional | IBV_QP_STATE))) {
    return EINVAL;
  }

  const uint8_t depth = fabric.nodes[device.node].read_depth;
  const size_t pkeys = Pkeys(fabric).size();
  if ((has(IBV_QP_PORT) && attr.port_num != kPort) ||
      (has(IBV_QP_PKEY_INDEX) && attr.pkey_index >= pkeys) ||
      (has(IBV_QP_PATH_MTU) && (attr.path_mtu < IBV_MTU_256 || attr.path_mtu > IBV_MTU_4096)) ||
      (has(IBV_QP_DEST_QPN) && attr.dest_qp_num > kMask24) ||
      (has(IBV_QP_MAX_QP_RD_ATOMIC) && attr.max_rd_atomic > depth) ||
      (has(IBV_QP_MAX_DEST_RD_ATOMIC) && attr.max_dest_rd_atomic > depth)) {
    return EINVAL;
  }
  if (has(IBV_QP_ALT_PATH)) {
    if (fabric.link == Link::kRoce || attr.alt_port_num != kPort || attr.alt_pkey_index >= pkeys) {
      return EINVAL;
    }
    if (const int error = CheckPath(fabric, device, attr.alt_ah_attr)) return error;
  }
  return has(IBV_QP_AV) ? CheckPath(fabric, device, attr.ah_attr) : 0;
}

void CopyAttributes(const ibv_qp_attr& from, int mask, ibv_qp_attr& to) {
  const auto has = [mask](int bit) { return (mask & bit) != 0; };
  if (has(IBV_QP_ACCESS_FLAGS)) to.qp_access_flags = from.qp_access_flags;
  if (has(IBV_QP_PKEY_INDEX)) to.pkey_index = from.pkey_index;
  if (has(IBV_QP_PORT)) to.port_num = from.port_num;
  if (has(IBV_QP_AV)) to.ah_attr = from.ah_attr;
  if (has(IBV_QP_PATH_MTU)) to.path_mtu = from.path_mtu;
  if (has(IBV_QP_DEST_QPN)) to.dest_qp_num = from.dest_qp_num;
  if (has(IBV_QP_MAX_QP_RD_ATOMIC)) to.max_rd_atomic = from.max_rd_atomic;
  if (has(IBV_QP_MAX_DEST_RD_ATOMIC)) to.max_dest_rd_atomic = from.max_dest_rd_atomic;
  if (has(IBV_QP_PATH_MIG_STATE)) to.path_mig_state = from.path_mig_state;
  // An adapter has only so many bits for these.
  if (has(IBV_QP_SQ_PSN)) to.sq_psn = from.sq_psn & kMask24;
  if (has(IBV_QP_TIMEOUT)) to.timeout = from.timeout & 31;
  if (has(IBV_QP_MIN_RNR_TIMER)) to.min_rnr_timer = from.min_rnr_timer & 31;
  if (has(IBV_QP_RETRY_CNT)) to.retry_cnt = from.retry_cnt & 7;
  if (has(IBV_QP_RNR_RETRY)) to.rnr_retry = from.rnr_retry & 7;
  if (has(IBV_QP_ALT_PATH)) {
    to.alt_ah_attr = from.alt_ah_attr;
    to.alt_pkey_index = from.alt_pkey_index;
    to.alt_port_num = from.alt_port_num;
    to.alt_timeout = from.alt_timeout & 31;
  }
}

}  // namespace softhca
