#include "verbs_core/qp.h"

#include <algorithm>
#include <cerrno>

#include "base/try.h"
#include "verbs_core/sizes.h"

namespace xrcm::verbs {
namespace {

// " (port 1, GID 3 -> 10.0.2.7)" if the change sets an address.
std::string AddressIn(const QpChange& change) {
  if ((change.mask() & IBV_QP_AV) == 0) return "";
  const ibv_ah_attr& address = change.attr().ah_attr;
  std::string text = " (port " + std::to_string(address.port_num);
  if (address.is_global) {
    Gid gid;
    std::copy_n(address.grh.dgid.raw, gid.size(), gid.begin());
    return text + ", GID " + std::to_string(address.grh.sgid_index) + " -> " + ToString(gid) + ")";
  }
  return text + " -> LID " + std::to_string(address.dlid) + ")";
}

}  // namespace

Status Qp::Modify(const QpChange& change) {
  ibv_qp_attr attr = change.attr();
  const int result = ibv_modify_qp(get(), &attr, change.mask());
  if (result == 0) return {};
  const int code = ErrnoOf(result);

  // The cached state misses what errors and other handles did, so ask the device.
  const Result<ibv_qp_state> state = State();
  const ibv_qp_state from = state.ok() ? *state : IBV_QPS_UNKNOWN;
  const ibv_qp_state to = change.mask() & IBV_QP_STATE ? change.attr().qp_state : from;
  const std::string what =
      "move " + Describe(get()) + " " + ToString(from) + "->" + ToString(to) + AddressIn(change);
  if (code == EINVAL && state.ok()) {
    const std::string why = ExplainRefusal(get()->qp_type, from, change);
    return Error{code, what + ": " + (why.empty() ? "the device refuses one of the values" : why)};
  }
  const bool unreachable = code == ETIMEDOUT || code == ENETUNREACH || code == EHOSTUNREACH;
  return SystemError(code, what, unreachable ? "The peer does not answer over the fabric" : "");
}

Result<QpAttributes> Qp::Query(int mask) {
  QpAttributes out;
  const ibv_qp_state cached = get()->state;
  // A provider may fill in only what the mask names.
  if (const int result = ibv_query_qp(get(), &out.attr, kAllAttributes, &out.init); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "query " + Describe(get()));
  }
  get()->state = mask & IBV_QP_STATE ? out.attr.qp_state : cached;
  if (get()->qp_type == IBV_QPT_XRC_RECV) {
    // Providers differ in what they make up for the queues that this QP does not have.
    out.init = {.cap = {.max_send_wr = 1, .max_send_sge = 1}, .qp_type = IBV_QPT_XRC_RECV};
  }
  out.attr.cap = out.init.cap;
  return out;
}

Result<ibv_qp_state> Qp::State() {
  XRCM_ASSIGN_OR_RETURN(const QpAttributes attributes, Query());
  return attributes.attr.qp_state;
}

Result<SendQp> SendQp::Create(const Context& context, const Pd& pd, const Cq& cq,
                              const SendQpOptions& options) {
  const ibv_device_attr& limits = context.limits();
  XRCM_RETURN_IF_ERROR(CheckSize(context, "send queue depth", options.depth, limits.max_qp_wr));
  XRCM_RETURN_IF_ERROR(CheckSize(context, "send queue max_sge", options.max_sge, limits.max_sge));
  ibv_qp_init_attr_ex attr{
      .qp_context = options.user_context,
      .send_cq = cq.get(),
      .cap = {.max_send_wr = options.depth,
              .max_send_sge = options.max_sge,
              .max_inline_data = options.max_inline},
      .qp_type = IBV_QPT_XRC_SEND,
      .sq_sig_all = options.signal_all,
      .comp_mask = IBV_QP_INIT_ATTR_PD,
      .pd = pd.get(),
  };
  SendQp qp(ibv_create_qp_ex(context.get(), &attr));
  if (const int code = errno; !qp) {
    // No device states its inline limit, so that can only be found by trying.
    return SystemError(code,
                       "create a send QP of " + std::to_string(options.depth) + " entries and " +
                           std::to_string(options.max_inline) + " inline bytes on " +
                           context.name(),
                       code == EINVAL ? "Ask for less of either" : MemoryAdvice(code));
  }
  qp.capacities_ = attr.cap;
  return qp;
}

Result<ReceiveQp> ReceiveQp::Create(const XrcDomain& domain, void* user_context) {
  ibv_context* context = domain.get()->context;
  ibv_qp_init_attr_ex attr{.qp_context = user_context,
                           .qp_type = IBV_QPT_XRC_RECV,
                           .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                           .xrcd = domain.get()};
  ReceiveQp qp(ibv_create_qp_ex(context, &attr));
  if (const int code = errno; !qp) {
    return SystemError(code, "create a receive QP on " + Describe(context),
                       code == ENOMEM ? "The device has run out of QPs" : "");
  }
  return qp;
}

Result<OpenedReceiveQp> OpenedReceiveQp::Open(const XrcDomain& domain, Qpn qpn) {
  ibv_context* context = domain.get()->context;
  ibv_qp_open_attr attr{
      .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
      .qp_num = Value(qpn),
      .xrcd = domain.get(),
      .qp_type = IBV_QPT_XRC_RECV};
  OpenedReceiveQp opened;
  opened.qp_ = Unowned(ibv_open_qp(context, &attr));
  if (const int code = errno; !opened) {
    return SystemError(code, "open receive QP " + ToString(qpn) + " on " + Describe(context),
                       code == EINVAL ? "The domain has no such receive QP" : "");
  }
  return opened;
}

Status OpenedReceiveQp::Modify(const QpChange& change) {
  if (change.MovesTo(IBV_QPS_RESET)) {
    return Error{EOPNOTSUPP, Describe(qp_.get()) +
                                 " was adopted after a restart and cannot go to RESET. Create a "
                                 "new receive QP in its place"};
  }
  return qp_.Modify(change);
}

Result<RcQp> RcQp::Create(const Context& context, const Pd& pd, const Cq& cq, uint32_t depth) {
  XRCM_RETURN_IF_ERROR(CheckSize(context, "RC QP depth", depth, context.limits().max_qp_wr));
  ibv_qp_init_attr attr{
      .send_cq = cq.get(),
      .recv_cq = cq.get(),
      .cap = {.max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 1, .max_recv_sge = 1},
      .qp_type = IBV_QPT_RC};
  RcQp qp(ibv_create_qp(pd.get(), &attr));
  if (const int code = errno; !qp) {
    return SystemError(code, "create an RC QP on " + context.name(), MemoryAdvice(code));
  }
  return qp;
}

}  // namespace xrcm::verbs
