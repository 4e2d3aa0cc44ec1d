#include "client/lib/rpc/conversions.h"

#include <algorithm>
#include <span>

#include "base/escape.h"

namespace xrcm::client::pb {
namespace {

using wire::Borrow;
using wire::OrEmpty;
using wire::Text;

// The fields that have the same name in the verbs struct and in the message.
#define XRCM_GRH_FIELDS(X) X(flow_label) X(sgid_index) X(hop_limit) X(traffic_class)
#define XRCM_CAP_FIELDS(X) \
  X(max_send_wr) X(max_recv_wr) X(max_send_sge) X(max_recv_sge) X(max_inline_data)
#define XRCM_AH_FIELDS(X) X(dlid) X(sl) X(src_path_bits) X(static_rate) X(is_global) X(port_num)
// clang-format off
#define XRCM_QP_FIELDS(X)                                                                   \
  X(qp_state) X(cur_qp_state) X(path_mtu) X(path_mig_state) X(qkey) X(rq_psn) X(sq_psn)     \
  X(dest_qp_num) X(qp_access_flags) X(pkey_index) X(alt_pkey_index) X(en_sqd_async_notify)  \
  X(sq_draining) X(max_rd_atomic) X(max_dest_rd_atomic) X(min_rnr_timer) X(port_num)        \
  X(timeout) X(retry_cnt) X(rnr_retry) X(alt_port_num) X(alt_timeout) X(rate_limit)
// clang-format on
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none.
#define XRCM_COPY(field) out.field = static_cast<decltype(out.field)>(in.field);
// NOLINTEND(bugprone-macro-parentheses)

template <typename In, typename Out>
void CopyGrh(const In& in, Out& out) {
  XRCM_GRH_FIELDS(XRCM_COPY);
}

template <typename Out, typename In>
Out CopyOfCapacities(const In& in) {
  Out out{};
  XRCM_CAP_FIELDS(XRCM_COPY)
  return out;
}

ibv_gid ToGid(const ProtobufCBinaryData& in) {
  ibv_gid out{};
  std::copy_n(in.data, std::min(in.len, sizeof out.raw), out.raw);
  return out;
}

wire::AddressVector FromAh(const ibv_ah_attr& in) {
  wire::AddressVector out{};
  XRCM_AH_FIELDS(XRCM_COPY)
  CopyGrh(in.grh, out);
  out.dgid = wire::BorrowBytes(&in.grh.dgid, sizeof in.grh.dgid);
  return out;
}

ibv_ah_attr ToAh(const wire::AddressVector& in) {
  ibv_ah_attr out{};
  XRCM_AH_FIELDS(XRCM_COPY)
  CopyGrh(in, out.grh);
  out.grh.dgid = ToGid(in.dgid);
  return out;
}

Epoch ToEpoch(const wire::Epoch& in) { return {in.domain_incarnation, in.withdrawals}; }

}  // namespace

wire::ConnectionId From(const ConnectionId& id) {
  return {.endpoint = id.endpoint, .node = Borrow(id.node), .generation = id.generation};
}

wire::Destination From(const QueueName& name, wire::Parts& parts) {
  return {.node = Borrow(name.node),
          .key = parts.Add(wire::QueueKey{.rank = name.key.rank, .index = name.key.index})};
}

wire::JobLabels From(const Launch& launch) {
  wire::JobLabels out{
      .job = launch.job,
      .job_name = wire::BorrowBytes(launch.job_name.data(), launch.job_name.size())};
  if (launch.rank) {
    out.optional_mpi_rank_case = XRCM__V1__JOB_LABELS__OPTIONAL_MPI_RANK_MPI_RANK;
    out.mpi_rank = *launch.rank;
  }
  return out;
}

wire::Patience From(const Timeouts& timeouts) {
  const auto left = std::chrono::ceil<Milliseconds>(timeouts.deadline - Clock::now());
  // A timeout of 0 would mean the default.
  return {.timeout_ms = static_cast<uint32_t>(std::clamp<int64_t>(left.count(), 1, UINT32_MAX)),
          .answer_within_ms = static_cast<uint32_t>(
              timeouts.answer_within < left ? timeouts.answer_within.count() : 0)};
}

wire::QpAttributes From(const ibv_qp_attr& in, wire::Parts& parts) {
  wire::QpAttributes out{.cap = parts.Add(CopyOfCapacities<wire::QpCapacities>(in.cap)),
                         .ah_attr = parts.Add(FromAh(in.ah_attr)),
                         .alt_ah_attr = parts.Add(FromAh(in.alt_ah_attr))};
  XRCM_QP_FIELDS(XRCM_COPY)
  return out;
}

ibv_qp_attr To(const wire::QpAttributes& in) {
  ibv_qp_attr out{.cap = CopyOfCapacities<ibv_qp_cap>(OrEmpty(in.cap)),
                  .ah_attr = ToAh(OrEmpty(in.ah_attr)),
                  .alt_ah_attr = ToAh(OrEmpty(in.alt_ah_attr))};
  XRCM_QP_FIELDS(XRCM_COPY)
  return out;
}

Error To(const wire::Error& error) { return {error.code, Printable(Text(error.message))}; }

ConnectionId To(const wire::ConnectionId& id) {
  return {id.endpoint, Text(id.node), id.generation};
}

LocalPort To(const wire::Port& port) {
  const auto& address = OrEmpty(port.address);
  const bool roce = address.link == XRCM__V1__LINK_KIND__LINK_KIND_ROCE;
  xrcm_port facts{
      .size = sizeof facts,
      .mtu = static_cast<ibv_mtu>(address.mtu),
      .lid = static_cast<uint16_t>(address.lid),
      .pkey_index = static_cast<uint16_t>(port.pkey_index),
      .port_num = static_cast<uint8_t>(port.port_num),
      .gid_index = static_cast<uint8_t>(port.gid_index),
      .link_layer =
          static_cast<uint8_t>(roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND),
      .active = port.active != 0,
  };
  facts.gid = ToGid(address.gid);
  return {Text(port.device), Text(port.rail), facts};
}

Attached To(const wire::Attached& in) {
  const auto& timers = OrEmpty(in.timers);
  Attached out{
      .client_id = in.client_id,
      .node = Text(in.node),
      .node_list = Text(in.node_list),
      .port = To(OrEmpty(in.port)),
      .timers = {.ack_timeout = static_cast<uint8_t>(timers.timeout),
                 .retry_count = static_cast<uint8_t>(timers.retry_cnt),
                 .rnr_retry = static_cast<uint8_t>(timers.rnr_retry),
                 .min_rnr_timer = static_cast<uint8_t>(timers.min_rnr_timer)},
      .events_missed = in.events_missed != 0,
      .counter_slot = in.counter_slot,
  };
  for (const auto* id : std::span(in.connections, in.n_connections)) {
    out.connections.push_back(To(*id));
  }
  return out;
}

Result<ResolvedQueue> To(const wire::Resolved& in) {
  if (OrEmpty(in.error).code != 0) return To(*in.error);
  const auto& queue = OrEmpty(in.queue);
  return ResolvedQueue{queue.srqn,
                       queue.incarnation,
                       {queue.data.data, queue.data.data + queue.data.len},
                       ToEpoch(OrEmpty(in.epoch)),
                       {in.neighbours, in.neighbours + in.n_neighbours}};
}

Result<Grant> To(const wire::Connected& in) {
  if (OrEmpty(in.error).code != 0) return To(*in.error);
  const auto& path = OrEmpty(in.path);
  return Grant{
      .receiver = {verbs::Qpn{in.receive_qpn}, verbs::Psn{in.psn}},
      .path = {.ah_attr = ToAh(OrEmpty(path.ah_attr)),
               .mtu = static_cast<ibv_mtu>(path.mtu),
               .pkey_index = static_cast<uint16_t>(path.pkey_index),
               .max_rd_atomic = static_cast<uint8_t>(path.max_rd_atomic),
               .max_dest_rd_atomic = static_cast<uint8_t>(path.max_dest_rd_atomic)},
      .path_description = Printable(Text(path.description)),
      .epoch = ToEpoch(OrEmpty(in.epoch)),
      .received_at = Clock::now(),
  };
}

}  // namespace xrcm::client::pb
