// The QPs, SRQs and CQs that librdmacm manages for an id. It makes them with the ordinary verbs, so
// they meet the same rules and costs as any program's.

#include <cstring>

#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

constexpr int kInitBits = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

int InitAttributes(bool serves_reads, ibv_qp_attr& attr) {
  attr = {.qp_state = IBV_QPS_INIT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .port_num = kPort};
  if (serves_reads) attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
  return kInitBits | IBV_QP_ACCESS_FLAGS;
}

// A min_rnr_timer of 0 is the longest, 655 ms.
int RtrAttributes(const CmId& id, ibv_qp_attr& attr) {
  attr = {.qp_state = IBV_QPS_RTR,
          .path_mtu = static_cast<ibv_mtu>(id.path.mtu),
          .rq_psn = id.receive_psn,
          .dest_qp_num = id.remote_qpn,
          .ah_attr = AddressVector(id)};
  const int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  if (id.KernelQpType() == IBV_QPT_XRC_SEND) return mask;
  attr.max_dest_rd_atomic = id.responder_resources;
  return mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

int RtsAttributes(const CmId& id, ibv_qp_attr& attr) {
  attr = {.qp_state = IBV_QPS_RTS,
          .sq_psn = id.send_psn,
          .timeout = id.ack_timeout.value_or(kAckTimeout)};
  const int mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT;
  if (id.KernelQpType() == IBV_QPT_XRC_RECV) return mask;
  attr.max_rd_atomic = id.initiator_depth;
  attr.retry_cnt = id.retry_count;
  attr.rnr_retry = id.rnr_retry_count;
  return mask | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
}

// Gives the mask for attr.qp_state, or zero if the id does not know that much.
int Attributes(const CmId& id, ibv_qp_attr& attr) {
  const ibv_qp_state state = attr.qp_state;
  if (id.verbs == nullptr) return 0;
  if (id.IsDatagram()) {
    attr = {.qp_state = state, .qkey = RDMA_UDP_QKEY, .port_num = kPort};
    return kInitBits | IBV_QP_QKEY;
  }
  // Before a connection's exchange, Linux gives those of INIT whichever state is asked for.
  if (id.stage < CmId::kCalling) {
    attr = {.qp_state = state, .port_num = kPort};
    return kInitBits | IBV_QP_ACCESS_FLAGS;
  }
  if (id.stage == CmId::kEnded) return 0;
  if (state == IBV_QPS_INIT) return InitAttributes(id.responder_resources != 0, attr);
  if (id.stage != CmId::kPaired) return 0;
  if (state == IBV_QPS_RTR) return RtrAttributes(id, attr);
  return state == IBV_QPS_RTS ? RtsAttributes(id, attr) : 0;
}

void DestroyCq(ibv_cq*& cq, ibv_comp_channel*& channel) {
  if (cq != nullptr) ibv_destroy_cq(std::exchange(cq, nullptr));
  if (channel != nullptr) ibv_destroy_comp_channel(std::exchange(channel, nullptr));
}

void DestroyCqs(CmId& id) {
  if (id.qp_type == IBV_QPT_XRC_RECV && id.srq != nullptr) return;  // The SRQ still has its CQ.
  const int saved = errno;
  DestroyCq(id.recv_cq, id.recv_cq_channel);
  DestroyCq(id.send_cq, id.send_cq_channel);
  errno = saved;
}

// Gives `wanted` the id's own CQ, unless the program has named one.
bool ProvideCq(CmId& id, uint32_t entries, ibv_cq*& wanted, ibv_cq*& own,
               ibv_comp_channel*& channel) {
  if (wanted == nullptr && own == nullptr && entries != 0) {
    channel = ibv_create_comp_channel(id.verbs);
    if (channel == nullptr) return false;
    own = ibv_create_cq(id.verbs, static_cast<int>(entries), static_cast<rdma_cm_id*>(&id), channel,
                        0);
    if (own == nullptr) return false;
  }
  if (wanted == nullptr) wanted = own;
  return true;
}

// Null with errno on failure.
ibv_qp* CreateQpInInit(CmId& id, ibv_qp_init_attr_ex& init) {
  if (id.qp_type == IBV_QPT_XRC_RECV &&
      ((init.comp_mask & IBV_QP_INIT_ATTR_XRCD) == 0 || init.xrcd == nullptr)) {
    init.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
    init.xrcd = DefaultDomain(*id.device);
    if (init.xrcd == nullptr) return nullptr;
  }
  if (!ProvideCq(id, init.cap.max_recv_wr, init.recv_cq, id.recv_cq, id.recv_cq_channel) ||
      !ProvideCq(id, init.cap.max_send_wr, init.send_cq, id.send_cq, id.send_cq_channel)) {
    return nullptr;
  }
  if (init.srq == nullptr) init.srq = id.srq;
  ibv_qp* qp = ibv_create_qp_ex(id.verbs, &init);
  if (qp == nullptr) return nullptr;
  ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
  const int mask = Attributes(id, attr);
  const int error = mask != 0 ? ibv_modify_qp(qp, &attr, mask) : EINVAL;
  if (error == 0) return qp;
  ibv_destroy_qp(qp);
  return NullWith(error);
}

// Null with errno on failure.
ibv_srq* CreateSrqFor(CmId& id, ibv_srq_init_attr_ex& init) {
  if (init.srq_type == IBV_SRQT_XRC) {
    if ((init.comp_mask & IBV_SRQ_INIT_ATTR_XRCD) == 0 || init.xrcd == nullptr) {
      init.xrcd = DefaultDomain(*id.device);
    }
    if ((init.comp_mask & IBV_SRQ_INIT_ATTR_CQ) == 0) init.cq = nullptr;
    if (init.xrcd == nullptr ||
        !ProvideCq(id, init.attr.max_wr, init.cq, id.recv_cq, id.recv_cq_channel)) {
      return nullptr;
    }
    init.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  }
  return ibv_create_srq_ex(id.verbs, &init);
}

}  // namespace

// librdmacm passes through INIT again, because the rights were not known the first time.
int MakeQpReady(CmId& id, bool serves_reads) {
  if (id.qp == nullptr) return 0;
  ibv_qp_attr attr;
  int error = ibv_modify_qp(id.qp, &attr, InitAttributes(serves_reads, attr));
  if (error == 0) error = ibv_modify_qp(id.qp, &attr, RtrAttributes(id, attr));
  if (error == 0) error = ibv_modify_qp(id.qp, &attr, RtsAttributes(id, attr));
  return error;
}

int FailQp(CmId& id) {
  ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
  return id.qp != nullptr ? ibv_modify_qp(id.qp, &attr, IBV_QP_STATE) : 0;
}

extern "C" {

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attr, int* mask) {
  const int bits = Attributes(CmId::Of(id), *attr);
  if (bits == 0) return MinusOneIf(EINVAL);
  *mask = bits;
  return 0;
}

int rdma_create_qp_ex(rdma_cm_id* verbs, ibv_qp_init_attr_ex* init) {
  CmId& id = CmId::Of(verbs);
  if (id.qp != nullptr || id.verbs == nullptr) return MinusOneIf(EINVAL);
  if ((init->comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || init->pd == nullptr) init->pd = id.pd;
  init->comp_mask |= IBV_QP_INIT_ATTR_PD;
  const auto clash = [](const ibv_cq* own, const ibv_cq* named) {
    return own != nullptr && named != nullptr && own != named;
  };
  if (init->pd == nullptr || init->pd->context != id.verbs || clash(id.recv_cq, init->recv_cq) ||
      clash(id.send_cq, init->send_cq)) {
    return MinusOneIf(EINVAL);
  }
  id.qp = CreateQpInInit(id, *init);
  if (id.qp == nullptr) {
    DestroyCqs(id);
    return -1;
  }
  id.pd = init->pd;
  return 0;
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* init) {
  // The extended struct begins with the plain one.
  ibv_qp_init_attr_ex extended = {};
  std::memcpy(&extended, init, sizeof(*init));
  extended.comp_mask = IBV_QP_INIT_ATTR_PD;
  extended.pd = pd;
  const int result = rdma_create_qp_ex(id, &extended);
  std::memcpy(init, &extended, sizeof(*init));
  return result;
}

void rdma_destroy_qp(rdma_cm_id* id) {
  ibv_destroy_qp(std::exchange(id->qp, nullptr));
  DestroyCqs(CmId::Of(id));
}

int rdma_create_srq_ex(rdma_cm_id* verbs, ibv_srq_init_attr_ex* init) {
  CmId& id = CmId::Of(verbs);
  if ((init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) == 0 || id.verbs == nullptr) {
    return MinusOneIf(EINVAL);
  }
  if ((init->comp_mask & IBV_SRQ_INIT_ATTR_PD) == 0 || init->pd == nullptr) init->pd = id.pd;
  init->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
  ibv_srq* srq = CreateSrqFor(id, *init);
  if (srq == nullptr) {
    DestroyCqs(id);
    return -1;
  }
  id.srq = srq;
  return 0;
}

int rdma_create_srq(rdma_cm_id* id, ibv_pd* pd, ibv_srq_init_attr* init) {
  ibv_srq_init_attr_ex extended = {
      init->srq_context, init->attr, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
      id->qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC, pd};
  const int result = rdma_create_srq_ex(id, &extended);
  init->attr = extended.attr;
  return result;
}

void rdma_destroy_srq(rdma_cm_id* id) {
  ibv_destroy_srq(std::exchange(id->srq, nullptr));
  DestroyCqs(CmId::Of(id));
}

}  // extern "C"
}  // namespace softhca
