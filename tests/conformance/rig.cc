#include "tests/conformance/rig.h"

#include <arpa/inet.h>
#include <poll.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <utility>

namespace conformance {
namespace {

constexpr uint8_t kPortNumber = 1;

void Check(int error, const std::string& what) {
  errno = error;
  Require(error == 0, what);
}

}  // namespace

void Require(bool ok, const std::string& what) {
  if (!ok) throw std::runtime_error("failed: " + what + " (" + std::strerror(errno) + ")");
}

bool Readable(int fd, std::chrono::milliseconds wait) {
  pollfd entry = {.fd = fd, .events = POLLIN};
  return poll(&entry, 1, static_cast<int>(wait.count())) == 1;
}

void WaitUntil(const std::function<bool()>& condition, const std::string& what) {
  const auto deadline = std::chrono::steady_clock::now() + kDeadline;
  for (int tries = 0; !condition(); ++tries) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("no " + what);
    if (tries > 1000) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

ibv_wc Next(ibv_cq* cq) {
  ibv_wc wc;
  int got = 0;
  WaitUntil([&] { return (got = ibv_poll_cq(cq, 1, &wc)) != 0; }, "completion");
  Require(got == 1, "ibv_poll_cq");
  return wc;
}

bool Empty(ibv_cq* cq) {
  ibv_wc wc;
  return ibv_poll_cq(cq, 1, &wc) == 0;
}

ibv_async_event NextEvent(ibv_context* context, bool with_established) {
  ibv_async_event event;
  do {
    Require(Readable(context->async_fd, kDeadline) && ibv_get_async_event(context, &event) == 0,
            "wait for an event");
    ibv_ack_async_event(&event);
  } while (event.event_type == IBV_EVENT_COMM_EST && !with_established);
  return event;
}

std::vector<ibv_event_type> PendingEvents(ibv_context* context) {
  std::vector<ibv_event_type> types;
  while (Readable(context->async_fd)) types.push_back(NextEvent(context, true).event_type);
  std::erase(types, IBV_EVENT_COMM_EST);
  return types;
}

ibv_qp_attr Attributes(const ibv_ah_attr& path, uint32_t peer_qpn) {
  return {.path_mtu = IBV_MTU_1024,
          .rq_psn = 1000,
          .sq_psn = 1000,
          .dest_qp_num = peer_qpn,
          .qp_access_flags = kAllAccess,
          .ah_attr = path,
          .max_rd_atomic = 1,
          .max_dest_rd_atomic = 1,
          .min_rnr_timer = 12,  // 0.64 ms.
          .port_num = kPortNumber,
          .timeout = 20,  // 4.3 s.
          .retry_cnt = 7,
          .rnr_retry = 7};
}

void Impatient(ibv_qp_attr& attr) {
  attr.timeout = 10;  // 4.2 ms.
  attr.retry_cnt = 2;
}

ibv_qp_attr Query(ibv_qp* qp) {
  ibv_qp_attr attr = {};
  ibv_qp_init_attr init = {};
  Check(ibv_query_qp(qp, &attr, kToInit | kToRtr | kToRts | IBV_QP_CAP, &init), "ibv_query_qp");
  return attr;
}

int Move(ibv_qp* qp, ibv_qp_state state, ibv_qp_attr attr, int mask) {
  attr.qp_state = state;
  return ibv_modify_qp(qp, &attr, mask);
}

void Raise(ibv_qp* qp, ibv_qp_state state, const ibv_qp_attr& attr) {
  if (state >= IBV_QPS_INIT) Check(Move(qp, IBV_QPS_INIT, attr, kToInit), "RESET to INIT");
  if (state >= IBV_QPS_RTR) Check(Move(qp, IBV_QPS_RTR, attr, kToRtr), "INIT to RTR");
  if (state >= IBV_QPS_RTS) Check(Move(qp, IBV_QPS_RTS, attr, kToRts), "RTR to RTS");
  if (state == IBV_QPS_ERR) Check(Move(qp, IBV_QPS_ERR), "RTS to ERR");
}

uint32_t NumberOf(ibv_srq* srq) {
  uint32_t number = 0;
  Check(ibv_get_srq_num(srq, &number), "ibv_get_srq_num");
  return number;
}

End::End(const char* device) {
  if (device == nullptr) device = std::getenv("CONFORMANCE_DEVICE");
  ibv_device** list = Require(ibv_get_device_list(nullptr), "ibv_get_device_list");
  for (ibv_device** each = list; *each != nullptr && context == nullptr; ++each) {
    if (device == nullptr || std::strcmp(device, (*each)->name) == 0) {
      context = ibv_open_device(*each);
    }
  }
  ibv_free_device_list(list);
  Require(context, "find and open a device");
  pd = Require(ibv_alloc_pd(context), "ibv_alloc_pd");
  cq = NewCq(256);
  mr = Require(ibv_reg_mr(pd, buffer.data(), buffer.size(), kAllAccess), "ibv_reg_mr");
}

void End::Close() {
  if (context != nullptr) ibv_close_device(std::exchange(context, nullptr));
}

bool End::HasXrc() const { return (Limits().device_cap_flags & IBV_DEVICE_XRC) != 0; }

ibv_device_attr End::Limits() const {
  ibv_device_attr attr;
  Check(ibv_query_device(context, &attr), "ibv_query_device");
  return attr;
}

ibv_port_attr End::Port() const {
  ibv_port_attr attr;
  Check(ibv_query_port(context, kPortNumber, &attr), "ibv_query_port");
  return attr;
}

ibv_ah_attr End::Address() const {
  const ibv_port_attr port = Port();
  if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
    return {.dlid = port.lid, .port_num = kPortNumber};
  for (int index = 0; index < port.gid_tbl_len; ++index) {
    ibv_gid_entry entry;
    if (ibv_query_gid_ex(context, kPortNumber, index, &entry, 0) == 0 &&
        entry.gid_type == IBV_GID_TYPE_ROCE_V2 && IN6_IS_ADDR_V4MAPPED(&entry.gid)) {
      return {.grh = {.dgid = entry.gid, .sgid_index = uint8_t(index), .hop_limit = 64},
              .is_global = 1,
              .port_num = kPortNumber};
    }
  }
  throw std::runtime_error("the port has no RoCE v2 GID with an IPv4 address");
}

ibv_cq* End::NewCq(int entries, ibv_comp_channel* channel) const {
  return Require(ibv_create_cq(context, entries, nullptr, channel, 0), "ibv_create_cq");
}

ibv_xrcd* End::OpenDomain(int fd, int oflags) const {
  ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, oflags};
  return ibv_open_xrcd(context, &attr);
}

ibv_qp* End::OpenQp(ibv_xrcd* domain, uint32_t qpn) const {
  ibv_qp_open_attr attr = {
      .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
      .qp_num = qpn,
      .xrcd = domain,
      .qp_type = IBV_QPT_XRC_RECV};
  return ibv_open_qp(context, &attr);
}

ibv_srq* End::NewSrq(ibv_xrcd* domain, ibv_cq* completions, uint32_t depth) const {
  const ibv_srq_attr sizes = {.max_wr = depth, .max_sge = 3};
  ibv_srq_init_attr plain = {.attr = sizes};
  ibv_srq_init_attr_ex xrc = {.attr = sizes,
                              .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                           IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                              .srq_type = IBV_SRQT_XRC,
                              .pd = pd,
                              .xrcd = domain,
                              .cq = completions != nullptr ? completions : cq};
  return Require(domain != nullptr ? ibv_create_srq_ex(context, &xrc) : ibv_create_srq(pd, &plain),
                 "create an SRQ");
}

ibv_qp_init_attr_ex End::QpRequest(ibv_qp_type type, ibv_srq* srq) const {
  const bool receives = type == IBV_QPT_RC && srq == nullptr;
  return {.send_cq = cq,
          .recv_cq = type == IBV_QPT_RC ? cq : nullptr,
          .srq = srq,
          .cap = {.max_send_wr = 32,
                  .max_recv_wr = receives ? 32U : 0,
                  .max_send_sge = 3,
                  .max_recv_sge = receives ? 1U : 0,
                  .max_inline_data = 64},
          .qp_type = type,
          .comp_mask = IBV_QP_INIT_ATTR_PD,
          .pd = pd};
}

ibv_qp* End::NewQp(ibv_qp_init_attr_ex request) const {
  return Require(ibv_create_qp_ex(context, &request), "create a QP");
}

ibv_qp* End::NewReceiveQp(ibv_xrcd* domain) const {
  return NewQp({.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain});
}

ibv_sge End::Sge(uint32_t offset, uint32_t length) const {
  return {reinterpret_cast<uintptr_t>(buffer.data()) + offset, length, mr->lkey};
}

Remote End::AsRemote(ibv_srq* srq) const {
  return {srq != nullptr ? NumberOf(srq) : 0, mr->rkey, Sge(0, 0).addr};
}

uint64_t& End::Word(uint32_t offset) { return *reinterpret_cast<uint64_t*>(&buffer[offset]); }

void End::PostReceive(ibv_srq* srq, uint64_t id, uint32_t offset, uint32_t length) const {
  ibv_sge sge = Sge(offset, length);
  ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;
  Check(ibv_post_srq_recv(srq, &wr, &bad), "ibv_post_srq_recv");
}

int End::Post(ibv_qp* qp, const Remote& remote, Work work) const {
  if (work.sges.empty() && work.length != 0) work.sges = {Sge(work.from, work.length)};
  ibv_send_wr wr = {.wr_id = work.id,
                    .sg_list = work.sges.data(),
                    .num_sge = static_cast<int>(work.sges.size()),
                    .opcode = work.opcode,
                    .send_flags = work.flags};
  wr.imm_data = work.immediate;
  wr.qp_type.xrc.remote_srqn = remote.srqn;
  if (work.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr.wr.atomic = {remote.address + work.to, work.compare_add, work.swap, remote.rkey};
  } else {
    wr.wr.rdma = {remote.address + work.to, remote.rkey};
  }
  ibv_send_wr* bad;
  return ibv_post_send(qp, &wr, &bad);
}

Link::Link(End& from, End& to, ibv_qp_type type, ibv_cq* completions)
    : from(from),
      to(to),
      domain(type == IBV_QPT_RC ? nullptr : Require(to.OpenDomain(), "ibv_open_xrcd")),
      srq(to.NewSrq(domain, completions)),
      sender(from.NewQp(from.QpRequest(type))),
      remote(to.AsRemote(domain != nullptr ? srq : nullptr)) {
  ibv_qp_init_attr_ex request = to.QpRequest(IBV_QPT_RC, srq);
  if (completions != nullptr) request.recv_cq = completions;
  receiver = domain != nullptr ? to.NewReceiveQp(domain) : to.NewQp(request);
}

Link& Link::Connect(const Adjust& at_sender, const Adjust& at_receiver) {
  ibv_qp_attr there = Attributes(to.Address(), receiver->qp_num);
  ibv_qp_attr back = Attributes(from.Address(), sender->qp_num);
  if (at_sender) at_sender(there);
  if (at_receiver) at_receiver(back);
  Raise(receiver, IBV_QPS_RTR, back);
  Raise(sender, IBV_QPS_RTS, there);
  return *this;
}

void Link::Post(const Work& work) const { Check(from.Post(sender, remote, work), "ibv_post_send"); }

ibv_wc_status Link::Run(const Work& work) const {
  Post(work);
  return Next(sender->send_cq).status;
}

}  // namespace conformance
