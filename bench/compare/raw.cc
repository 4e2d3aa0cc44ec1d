#include "bench/compare/raw.h"

#include "base/fd.h"
#include "bench/system.h"

namespace xrcm::bench {
namespace {

verbs::XrcDomain OpenByFile(const verbs::Context& context, const std::string& path) {
  const Fd file(CheckSystem(open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600), path));
  return verbs::XrcDomain::Open(context, file.get()).value();
}

}  // namespace

RawRank::RawRank(const std::string& domain_file, uint32_t receives, uint32_t sends)
    : port(verbs::ChoosePort({}).value()),
      context(verbs::Context::Open(port.device).value()),
      pd(verbs::Pd::Create(context).value()),
      send_cq(verbs::Cq::Create(context, static_cast<int>(sends)).value()),
      receive_cq(verbs::Cq::Create(context, static_cast<int>(receives)).value()),
      domain(OpenByFile(context, domain_file)),
      srq(verbs::XrcSrq::Create(context, domain, pd, receive_cq, {.depth = receives}).value()) {}

verbs::SendQp RawRank::NewSendQp() const {
  auto qp =
      verbs::SendQp::Create(context, pd, send_cq, {.depth = kSendDepth, .max_inline = kInlineBytes})
          .value();
  qp.Modify(verbs::SendQpToInit(port.number, port.pkey_index)).value();
  return qp;
}

verbs::ReceiveQp RawRank::NewReceiveQp() const {
  auto qp = verbs::ReceiveQp::Create(domain).value();
  qp.Modify(verbs::ReceiveQpToInit(port)).value();
  return qp;
}

PlainSrq RawRank::NewPlainSrq(uint32_t depth) const {
  ibv_srq_init_attr sizes = {.attr = {.max_wr = depth, .max_sge = 1}};
  PlainSrq receives(ibv_create_srq(pd.get(), &sizes));
  if (!receives) CheckSystem(-1, "create an SRQ");
  return receives;
}

RcQp RawRank::NewRcQp(const PlainSrq& receives) const {
  // The smallest queue that will do, since a mesh has thousands of them.
  ibv_qp_init_attr attributes = {.send_cq = send_cq.get(),
                                 .recv_cq = receive_cq.get(),
                                 .srq = receives.get(),
                                 .cap = {.max_send_wr = 1, .max_send_sge = 1},
                                 .qp_type = IBV_QPT_RC};
  RcQp qp(ibv_create_qp(pd.get(), &attributes));
  if (!qp) CheckSystem(-1, "create an RC QP");
  qp.Modify(verbs::ReceiveQpToInit(port)).value();
  return qp;
}

verbs::Path RawRank::PathTo(const verbs::PortAddress& remote) const {
  return verbs::DirectPath({}, port, remote).value();
}

void PostReceives(ibv_srq* srq, Buffer& inbox) {
  for (size_t slot = 0; slot < inbox.slots(); ++slot) {
    ibv_sge element = inbox.Element(slot);
    ibv_recv_wr request = {.wr_id = slot, .sg_list = &element, .num_sge = 1}, *bad;
    CheckCode(ibv_post_srq_recv(srq, &request, &bad), "post a receive");
  }
}

void Accept(verbs::Qp& receiver, const verbs::Path& path, verbs::RemoteQp sender) {
  receiver.Modify(verbs::ReceiveQpToRtr(path, sender, {})).value();
}

void Dial(verbs::SendQp& sender, const verbs::Path& path, verbs::RemoteQp receiver) {
  sender.Modify(verbs::SendQpToRtr(path, receiver)).value();
  sender.Modify(verbs::SendQpToRts(path, receiver.psn, {})).value();
}

}  // namespace xrcm::bench
