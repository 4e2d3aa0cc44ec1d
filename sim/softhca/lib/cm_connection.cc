// librdmacm's calls that make and end a connection. The broker has the states and the exchange.

#include <algorithm>
#include <cstring>

#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

// The counts have three bits in a message.
constexpr uint8_t kMostRetries = 7;

// librdmacm checks only in the TCP port space.
int CheckParameters(const CmId& id, const rdma_conn_param* param) {
  if (id.ps != RDMA_PS_TCP) return 0;
  if (param == nullptr) return id.qp != nullptr ? 0 : EINVAL;
  const auto fits = [&id](uint8_t depth) {
    return depth == RDMA_MAX_RESP_RES || depth <= id.node->record->read_depth;
  };
  return fits(param->responder_resources) && fits(param->initiator_depth) ? 0 : EINVAL;
}

// Takes the program's depths. Where it asks for the most, those that the id has stay, within the
// device's limit.
void ChooseDepths(CmId& id, const rdma_conn_param* param) {
  const auto choose = [&id](uint8_t& depth, uint8_t wish) {
    depth = wish != RDMA_MAX_RESP_RES ? wish : std::min(depth, id.node->record->read_depth);
  };
  choose(id.responder_resources, param != nullptr ? param->responder_resources : UINT8_MAX);
  choose(id.initiator_depth, param != nullptr ? param->initiator_depth : UINT8_MAX);
}

int SetPrivateData(CmOffer& offer, const void* data, uint8_t length, uint8_t room) {
  offer.private_length = room;
  if (data == nullptr) return 0;
  if (length > room) return EINVAL;
  std::memcpy(offer.private_data, data, length);
  return 0;
}

int MakeOffer(const CmId& id, const rdma_conn_param* param, uint8_t room, CmOffer& offer) {
  static constexpr rdma_conn_param kDefaults = {.retry_count = kMostRetries,
                                                .rnr_retry_count = kMostRetries};
  const rdma_conn_param& wish = param != nullptr ? *param : kDefaults;
  offer = {.qpn = (id.qp != nullptr ? id.qp->qp_num : wish.qp_num) & kMask24,
           .psn = id.receive_psn,
           .responder_resources = id.responder_resources,
           .initiator_depth = id.initiator_depth,
           .flow_control = static_cast<uint8_t>(wish.flow_control & 1),
           .retry_count = std::min(wish.retry_count, kMostRetries),
           .rnr_retry_count = std::min(wish.rnr_retry_count, kMostRetries),
           .srq = id.qp != nullptr ? id.qp->srq != nullptr : wish.srq != 0,
           .mtu = id.path.mtu,
           .tos = id.tos};
  return SetPrivateData(offer, wish.private_data, wish.private_data_len, room);
}

int Call(CmId& id, const rdma_conn_param* param) {
  if (id.stage != CmId::kRouteResolved) return EINVAL;
  if (const int error = CheckParameters(id, param)) return error;
  id.responder_resources = id.initiator_depth = UINT8_MAX;
  ChooseDepths(id, param);
  Request request = {.op = Op::kCmConnect,
                     .attr = {.ah_attr = AddressVector(id)},
                     .cm = {.remote = CmAddress::Of(&id.route.addr.dst_addr)}};
  CmOffer& offer = request.cm.offer;
  if (const int error = MakeOffer(id, param, id.IsDatagram() ? kLookupRoom : kRequestRoom, offer)) {
    return error;
  }
  id.retry_count = offer.retry_count;
  // XRC goes one way, so its request says nothing about the other.
  if (id.KernelQpType() == IBV_QPT_XRC_SEND) {
    offer.responder_resources = offer.retry_count = offer.rnr_retry_count = offer.srq = 0;
  }
  // Another thread may read the answer before this one goes on.
  id.stage = CmId::kCalling;
  const bool waits = id.synchronous;
  if (const int error = id.Command(request).error) return error;
  return waits ? id.Complete() : 0;
}

int Answer(CmId& id, const rdma_conn_param* param) {
  if (id.stage != CmId::kPaired) return EINVAL;
  if (const int error = CheckParameters(id, param)) return error;
  // The QP's rights follow the request, whatever depths the program chooses.
  const bool serves_reads = id.responder_resources != 0;
  ChooseDepths(id, param);
  if (!id.IsDatagram()) {
    if (const int error = MakeQpReady(id, serves_reads)) return error;
  }
  Request request = {Op::kCmAccept};
  CmOffer& offer = request.cm.offer;
  int error = MakeOffer(id, param, id.IsDatagram() ? kLookupReplyRoom : kReplyRoom, offer);
  offer.retry_count = 0;
  if (id.KernelQpType() == IBV_QPT_XRC_RECV) {
    offer.initiator_depth = offer.flow_control = 0;
    offer.srq = 1;
  }
  const bool waits = id.synchronous && !id.IsDatagram();
  if (error == 0) error = id.Command(request).error;
  if (error == 0) return waits ? id.Complete() : 0;
  // Linux rejects a request that it could not accept.
  id.Command({.op = Op::kCmReject, .cm = {.status = kRejectByProgram}});
  FailQp(id);
  return error;
}

int Refuse(CmId& id, RejectReason reason, const void* data, uint8_t length) {
  Request request = {.op = Op::kCmReject, .cm = {.status = reason}};
  const uint8_t room = id.IsDatagram() ? kLookupReplyRoom : kRejectRoom;
  if (const int error = SetPrivateData(request.cm.offer, data, length, room)) return error;
  if (const int error = id.Command(request).error) return error;
  id.stage = CmId::kEnded;
  return 0;
}

}  // namespace

void Pair(CmId& id, const CmOffer& theirs) {
  id.stage = CmId::kPaired;
  id.remote_qpn = theirs.qpn;
  id.send_psn = theirs.psn;
  id.responder_resources = theirs.initiator_depth;
  id.initiator_depth = theirs.responder_resources;
  id.rnr_retry_count = theirs.rnr_retry_count;
}

int Confirm(CmId& id) {
  int error = MakeQpReady(id, id.responder_resources != 0);
  if (error == 0) error = id.Command({Op::kCmConfirm}).error;
  if (error != 0) FailQp(id);
  return error;
}

extern "C" {

int rdma_listen(rdma_cm_id* verbs, int backlog) {
  CmId& id = CmId::Of(verbs);
  if (id.stage == CmId::kIdle) {
    if (const int error = BindAddress(id, {.v6 = {.sin6_family = AF_INET}}))
      return MinusOneIf(error);
  }
  if (id.stage != CmId::kBound) return MinusOneIf(EINVAL);
  const int error = id.Command({.op = Op::kCmListen, .value = backlog}).error;
  if (error == 0) id.stage = CmId::kListening;
  return MinusOneIf(error);
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* param) {
  return MinusOneIf(Call(CmId::Of(id), param));
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* param) {
  return MinusOneIf(Answer(CmId::Of(id), param));
}

int rdma_establish(rdma_cm_id* id) {
  return MinusOneIf(id->qp != nullptr ? EINVAL : Confirm(CmId::Of(id)));
}

int rdma_reject(rdma_cm_id* id, const void* data, uint8_t length) {
  return MinusOneIf(Refuse(CmId::Of(id), kRejectByProgram, data, length));
}

int rdma_reject_ece(rdma_cm_id* id, const void* data, uint8_t length) {
  return MinusOneIf(Refuse(CmId::Of(id), kRejectVendorOption, data, length));
}

int rdma_notify(rdma_cm_id* id, ibv_event_type event) {
  if (event != IBV_EVENT_COMM_EST) return MinusOneIf(EINVAL);
  return MinusOneIf(CmId::Of(id).Command({Op::kCmNotify}).error);
}

int rdma_disconnect(rdma_cm_id* verbs) {
  CmId& id = CmId::Of(verbs);
  if (id.verbs == nullptr) return MinusOneIf(EINVAL);
  // Another thread may destroy the id as soon as it has the event.
  const bool waits = id.synchronous;
  int error = FailQp(id);
  if (error == 0) error = id.Command({Op::kCmDisconnect}).error;
  return MinusOneIf(error == 0 && waits ? id.Complete() : error);
}

}  // extern "C"
}  // namespace softhca
