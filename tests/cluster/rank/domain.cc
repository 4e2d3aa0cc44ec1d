// Commands for the domain, its events, and QPs that are connected by hand.
#include <poll.h>

#include "tests/cluster/rank/rank.h"

namespace xrcm::rank {
namespace {

// clang-format off
#define QP_FIELDS(X)                                                                              \
  X(qp_state) X(cur_qp_state) X(path_mtu) X(path_mig_state) X(rq_psn) X(sq_psn) X(dest_qp_num)    \
  X(qp_access_flags) X(pkey_index) X(alt_pkey_index) X(max_rd_atomic) X(max_dest_rd_atomic)       \
  X(min_rnr_timer) X(port_num) X(timeout) X(retry_cnt) X(rnr_retry) X(alt_port_num) X(alt_timeout)
#define AH_FIELDS(X) X(dlid) X(sl) X(src_path_bits) X(static_rate) X(is_global) X(port_num)
#define GRH_FIELDS(X) X(flow_label) X(sgid_index) X(hop_limit) X(traffic_class)
#define CAP_FIELDS(X) X(max_send_wr) X(max_recv_wr) X(max_send_sge) X(max_recv_sge) X(max_inline_data)
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none.
#define READ(field) out.field = static_cast<decltype(out.field)>(in.value(#field, 0U));
#define WRITE(field) out[#field] = static_cast<uint32_t>(in.field);
// NOLINTEND(bugprone-macro-parentheses)

ibv_global_route ToGrh(const Json& in) {
  ibv_global_route out{};
  GRH_FIELDS(READ)
  if (in.contains("dgid")) in.at("dgid").get_to(out.dgid.raw);
  return out;
}
ibv_ah_attr ToAh(const Json& in) {
  ibv_ah_attr out{.grh = ToGrh(in)};
  AH_FIELDS(READ)
  return out;
}
ibv_qp_attr ToAttr(const Json& in) {
  ibv_qp_attr out{.ah_attr = ToAh(in.value("ah_attr", Json::object())),
                  .alt_ah_attr = ToAh(in.value("alt_ah_attr", Json::object()))};
  QP_FIELDS(READ)
  return out;
}
Json FromGrh(const ibv_global_route& in) {
  Json out{{"dgid", in.dgid.raw}};
  GRH_FIELDS(WRITE)
  return out;
}
Json FromAh(const ibv_ah_attr& in) {
  Json out = FromGrh(in.grh);
  AH_FIELDS(WRITE)
  return out;
}
Json FromCap(const ibv_qp_cap& in) {
  Json out;
  CAP_FIELDS(WRITE)
  return out;
}
// clang-format on

Json Open(const Json& in) {
  const std::string socket = in.value("socket", ""), rail = in.value("rail", "");
  const xrcm_options options{
      .size = sizeof options,
      .socket = socket.c_str(),
      .rail = rail.c_str(),
      .context = in.value("borrow_context", false) ? state().other_context : nullptr,
      .timeout_ms = in.value("timeout_ms", 0U)};
  char launch[XRCM_NAME_MAX + 1] = "";
  if (!in.contains("name")) Check(xrcm_default_domain(launch, sizeof launch));
  Check(xrcm_open_domain(in.value("name", launch).c_str(), in.value("oflag", O_CREAT), &options,
                         &state().domain));
  return {{"node", xrcm_node(state().domain)}, {"name", xrcm_domain_name(state().domain)}};
}

// The rank's own verbs objects go first, unless the close is bound to be refused.
Json Close(const Json&) {
  State& all = state();
  const bool busy = std::ranges::any_of(all.queues, &Queue::handle) ||
                    std::ranges::any_of(all.endpoints, std::identity());
  if (!busy) {
    // EIO is for an object that went with its device.
    const auto check = [](int code) { CheckVerb(code == EIO ? 0 : code); };
    for (ibv_qp* qp : std::exchange(all.raw_qps, {})) check(ibv_destroy_qp(qp));
    for (ibv_cq* cq : std::exchange(all.cqs, {})) check(ibv_destroy_cq(cq));
    for (const Memory& memory : all.memory) check(ibv_dereg_mr(memory.mr));
    all = {.domain = all.domain, .other_context = all.other_context};
  }
  Check(xrcm_close_domain(all.domain));
  all.domain = nullptr;
  return nullptr;
}

Json Port(const Json&) {
  xrcm_port port{.size = sizeof port};
  Check(xrcm_query_port(state().domain, &port));
  return {{"gid", port.gid.raw},
          {"mtu", port.mtu},
          {"lid", port.lid},
          {"pkey_index", port.pkey_index},
          {"port_num", port.port_num},
          {"gid_index", port.gid_index},
          {"roce", port.link_layer == IBV_LINK_LAYER_ETHERNET},
          {"active", port.active != 0}};
}

Json FromEvent(const xrcm_event& event) {
  constexpr const char* kTypes[] = {
      "",           "destination gone", "connection lost", "connection repaired", "queue low",
      "receive qp", "port changed",     "device error",    "domain lost",         "overflow"};
  Json out{{"type", kTypes[event.type]},
           {"error", event.error},
           {"endpoint", IndexOf(state().endpoints, event.endpoint)},
           {"destination", IndexOf(state().destinations, event.destination)},
           {"node", event.address.node == nullptr ? "" : event.address.node},
           {"rank", event.address.rank},
           {"qpn", event.qpn},
           {"verbs_event", event.verbs_event},
           {"message", event.message}};
  if (event.queue != nullptr) out["srqn"] = xrcm_queue_srqn(event.queue);
  return out;
}

bool Readable(int fd, const Json& in) {
  pollfd wanted{fd, POLLIN, 0};
  return poll(&wanted, 1, in.value("wait_ms", 0)) == 1;
}

Json Events(const Json& in) {
  Json events = Json::array();
  if (!Readable(xrcm_event_fd(state().domain), in)) return events;
  for (xrcm_event event{.size = sizeof event}; xrcm_next_event(state().domain, &event) == 0;) {
    events.push_back(FromEvent(event));
  }
  return events;
}

Json OpenOtherContext(const Json&) {
  ibv_device** devices = Made(ibv_get_device_list(nullptr));
  state().other_context = Made(ibv_open_device(devices[0]));
  ibv_free_device_list(devices);
  return nullptr;
}

Json OtherContextEvent(const Json& in) {
  if (!Readable(state().other_context->async_fd, in)) return nullptr;
  ibv_async_event event{};
  CheckVerb(ibv_get_async_event(state().other_context, &event));
  ibv_ack_async_event(&event);
  return event.event_type;
}

Json CreateCq(const Json& in) {
  ibv_context* context = xrcm_context(state().domain);
  state().cqs.push_back(Made(ibv_create_cq(context, in.value("depth", 256), nullptr, nullptr, 0)));
  return state().cqs.size() - 1;
}

Json CreateRawQp(const Json& in) {
  CreateCq(Json::object());
  const bool rc = in.value("rc", false);
  ibv_qp_init_attr init{.send_cq = state().cqs.back(),
                        .recv_cq = rc ? state().cqs.back() : nullptr,
                        .cap = {.max_send_wr = 16, .max_send_sge = 1},
                        .qp_type = rc ? IBV_QPT_RC : IBV_QPT_XRC_SEND};
  state().raw_qps.push_back(Made(ibv_create_qp(xrcm_pd(state().domain), &init)));
  return state().raw_qps.back()->qp_num;
}

Json ModifyRawQp(const Json& in) {
  ibv_qp_attr attr = ToAttr(in.at("attr"));
  CheckVerb(ibv_modify_qp(state().raw_qps.back(), &attr, in.at("mask")));
  return nullptr;
}

Json CreateReceiveQp(const Json&) {
  uint32_t qpn = 0;
  Check(xrcm_create_rcv_qp(state().domain, &qpn));
  return qpn;
}

Json ModifyReceiveQp(const Json& in) {
  const ibv_qp_attr attr = ToAttr(in.at("attr"));
  Check(xrcm_modify_rcv_qp(state().domain, in.at("qpn"), &attr, in.at("mask")));
  return nullptr;
}

Json QueryReceiveQp(const Json& in) {
  // Not zeros, so that a field that the library leaves alone shows.
  ibv_qp_attr attr;
  ibv_qp_init_attr init;
  std::memset(&attr, 1, sizeof attr);
  std::memset(&init, 1, sizeof init);
  Check(xrcm_query_rcv_qp(state().domain, in.at("qpn"), &attr, IBV_QP_STATE, &init));
  return FromQp(attr, init);
}

auto WithQpn(int (*function)(xrcm_domain*, uint32_t)) {
  return [function](const Json& in) {
    Check(function(state().domain, in.at("qpn")));
    return Json();
  };
}

}  // namespace

Json FromQp(const ibv_qp_attr& in, const ibv_qp_init_attr& init) {
  Json out{{"ah_attr", FromAh(in.ah_attr)},
           {"alt_ah_attr", FromAh(in.alt_ah_attr)},
           {"cap", FromCap(in.cap)}};
  QP_FIELDS(WRITE)
  out["init"] = {{"cap", FromCap(init.cap)},
                 {"qp_type", init.qp_type},
                 {"qp_context", reinterpret_cast<uintptr_t>(init.qp_context)},
                 {"send_cq", reinterpret_cast<uintptr_t>(init.send_cq)},
                 {"recv_cq", reinterpret_cast<uintptr_t>(init.recv_cq)},
                 {"srq", reinterpret_cast<uintptr_t>(init.srq)}};
  return out;
}

Commands DomainCommands() {
  return {
      {"open", Open},
      {"close", Close},
      {"port", Port},
      {"events", Events},
      {"endpoint_readable",
       [](const Json& in) {
         return Readable(xrcm_endpoint_fd(Pick(state().endpoints, in, "endpoint")), in);
       }},
      {"open_other_context", OpenOtherContext},
      {"other_context_event", OtherContextEvent},
      {"create_cq", CreateCq},
      {"create_raw_qp", CreateRawQp},
      {"modify_raw_qp", ModifyRawQp},
      {"create_rcv_qp", CreateReceiveQp},
      {"modify_rcv_qp", ModifyReceiveQp},
      {"query_rcv_qp", QueryReceiveQp},
      {"reg_rcv_qp", WithQpn(xrcm_reg_rcv_qp)},
      {"unreg_rcv_qp", WithQpn(xrcm_unreg_rcv_qp)},
  };
}

}  // namespace xrcm::rank
