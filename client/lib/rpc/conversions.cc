#include "client/lib/rpc/conversions.h"

#include <algorithm>
#include <cstring>

#include "base/escape.h"

namespace xrcm::client::pb {
namespace {

// The fields that have the same name in the verbs struct and in the message.
#define XRCM_GRH_FIELDS(X) X(flow_label) X(sgid_index) X(hop_limit) X(traffic_class)
#define XRCM_AH_FIELDS(X) X(dlid) X(sl) X(src_path_bits) X(static_rate) X(is_global) X(port_num)
// clang-format off
#define XRCM_QP_FIELDS(X)                                                                   \
  X(qp_state) X(cur_qp_state) X(path_mtu) X(path_mig_state) X(qkey) X(rq_psn) X(sq_psn)     \
  X(dest_qp_num) X(qp_access_flags) X(pkey_index) X(alt_pkey_index) X(en_sqd_async_notify)  \
  X(sq_draining) X(max_rd_atomic) X(max_dest_rd_atomic) X(min_rnr_timer) X(port_num)        \
  X(timeout) X(retry_cnt) X(rnr_retry) X(alt_port_num) X(alt_timeout) X(rate_limit)         \
  X(cap.max_send_wr) X(cap.max_recv_wr) X(cap.max_send_sge) X(cap.max_recv_sge)             \
  X(cap.max_inline_data)
// clang-format on
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none.
#define XRCM_COPY(field) out.field = static_cast<decltype(out.field)>(in.field);
// NOLINTEND(bugprone-macro-parentheses)

template <typename In, typename Out>
void CopyGrh(const In& in, Out& out){XRCM_GRH_FIELDS(XRCM_COPY)}

xrcm_v1_AddressVector FromAh(const ibv_ah_attr& in) {
  xrcm_v1_AddressVector out{};
  XRCM_AH_FIELDS(XRCM_COPY)
  CopyGrh(in.grh, out);
  out.dgid.size = sizeof in.grh.dgid;
  std::memcpy(out.dgid.bytes, &in.grh.dgid, sizeof in.grh.dgid);
  return out;
}

ibv_ah_attr ToAh(const xrcm_v1_AddressVector& in) {
  ibv_ah_attr out{};
  XRCM_AH_FIELDS(XRCM_COPY)
  CopyGrh(in, out.grh);
  std::memcpy(&out.grh.dgid, in.dgid.bytes, in.dgid.size);
  return out;
}

Epoch ToEpoch(const xrcm_v1_Epoch& in) { return {in.domain_incarnation, in.withdrawals}; }

}  // namespace

xrcm_v1_ConnectionId From(const ConnectionId& id) {
  return {id.endpoint, Borrow(id.node), id.generation};
}

xrcm_v1_Destination From(const QueueName& name) {
  return {.node = Borrow(name.node), .has_key = true, .key = {name.key.rank, name.key.index}};
}

xrcm_v1_JobLabels From(const Launch& launch) {
  xrcm_v1_JobLabels out{.job = launch.job,
                        .has_mpi_rank = launch.rank.has_value(),
                        .mpi_rank = launch.rank.value_or(0)};
  // The daemon keeps less of a long name than fits here.
  out.job_name.size = static_cast<pb_size_t>(launch.job_name.copy(
      reinterpret_cast<char*>(out.job_name.bytes), sizeof(out.job_name.bytes)));
  return out;
}

xrcm_v1_Patience From(const Timeouts& timeouts) {
  const auto left = std::chrono::ceil<Milliseconds>(timeouts.deadline - Clock::now());
  // A timeout of 0 would mean the default.
  return {
      static_cast<uint32_t>(std::clamp<int64_t>(left.count(), 1, UINT32_MAX)),
      static_cast<uint32_t>(timeouts.answer_within < left ? timeouts.answer_within.count() : 0)};
}

xrcm_v1_QpAttributes From(const ibv_qp_attr& in) {
  xrcm_v1_QpAttributes out{.has_cap = true,
                           .has_ah_attr = true,
                           .ah_attr = FromAh(in.ah_attr),
                           .has_alt_ah_attr = true,
                           .alt_ah_attr = FromAh(in.alt_ah_attr)};
  XRCM_QP_FIELDS(XRCM_COPY)
  return out;
}

ibv_qp_attr To(const xrcm_v1_QpAttributes& in) {
  ibv_qp_attr out{.ah_attr = ToAh(in.ah_attr), .alt_ah_attr = ToAh(in.alt_ah_attr)};
  XRCM_QP_FIELDS(XRCM_COPY)
  return out;
}

Error To(const xrcm_v1_Error& error) { return {error.code, Printable(Text(error.message))}; }

ConnectionId To(const xrcm_v1_ConnectionId& id) {
  return {id.endpoint, Text(id.node), id.generation};
}

LocalPort To(const xrcm_v1_Port& port) {
  const bool roce = port.address.link == xrcm_v1_LinkKind_LINK_KIND_ROCE;
  xrcm_port facts{
      .size = sizeof facts,
      .mtu = static_cast<ibv_mtu>(port.address.mtu),
      .lid = static_cast<uint16_t>(port.address.lid),
      .pkey_index = static_cast<uint16_t>(port.pkey_index),
      .port_num = static_cast<uint8_t>(port.port_num),
      .gid_index = static_cast<uint8_t>(port.gid_index),
      .link_layer =
          static_cast<uint8_t>(roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND),
      .active = port.active,
  };
  std::memcpy(&facts.gid, port.address.gid.bytes, port.address.gid.size);
  return {Text(port.device), Text(port.rail), facts};
}

Attached To(const xrcm_v1_Attached& in) {
  Attached out{
      .client_id = in.client_id,
      .node = Text(in.node),
      .node_list = Text(in.node_list),
      .port = To(in.port),
      .timers = {.ack_timeout = static_cast<uint8_t>(in.timers.timeout),
                 .retry_count = static_cast<uint8_t>(in.timers.retry_cnt),
                 .rnr_retry = static_cast<uint8_t>(in.timers.rnr_retry),
                 .min_rnr_timer = static_cast<uint8_t>(in.timers.min_rnr_timer)},
      .events_missed = in.events_missed,
      .counter_slot = in.counter_slot,
  };
  for (const auto& id : std::span(in.connections, in.connections_count)) {
    out.connections.push_back(To(id));
  }
  return out;
}

Result<ResolvedQueue> To(const xrcm_v1_Resolved& in) {
  if (in.error.code != 0) return To(in.error);
  ResolvedQueue out{in.queue.srqn, in.queue.incarnation, "", ToEpoch(in.epoch)};
  if (const pb_bytes_array_t* data = in.queue.data) {
    out.data.assign(reinterpret_cast<const char*>(data->bytes), data->size);
  }
  return out;
}

Result<Grant> To(const xrcm_v1_Connected& in) {
  if (in.error.code != 0) return To(in.error);
  return Grant{
      .receiver = {verbs::Qpn{in.receive_qpn}, verbs::Psn{in.psn}},
      .path = {.ah_attr = ToAh(in.path.ah_attr),
               .mtu = static_cast<ibv_mtu>(in.path.mtu),
               .pkey_index = static_cast<uint16_t>(in.path.pkey_index),
               .max_rd_atomic = static_cast<uint8_t>(in.path.max_rd_atomic),
               .max_dest_rd_atomic = static_cast<uint8_t>(in.path.max_dest_rd_atomic)},
      .path_description = Printable(Text(in.path.description)),
      .epoch = ToEpoch(in.epoch),
      .received_at = Clock::now(),
  };
}

}  // namespace xrcm::client::pb
