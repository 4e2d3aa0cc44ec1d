#include "daemon/core/handlers/receive_qp_calls.h"

#include "daemon/core/describe.h"

namespace xrcm::daemon {

std::optional<QpId> ReceiveQpCalls::FindQpOrFail(const ClientCall& call, uint32_t qpn) {
  const std::optional<QpId> id = call.domain.qps.FindLive(qpn);
  if (!id) {
    env_.Fail(call.id, {EINVAL, StrCat(Describe(call.domain.key()), " has no receive QP ", qpn,
                                       " on ", env_.node_name())});
  }
  return id;
}

void ReceiveQpCalls::Handle(const ClientCall& call, const v1::CreateReceiveQpRequest& request) {
  Domain& domain = call.domain;
  if (auto qpn = domain.clients.FindAnswer(call.client, request.request_id())) {
    return AnswerCreate(call.id, static_cast<uint32_t>(*qpn));
  }
  if (!env_.StartWaitOrFail(call)) return;
  const RequestKey key{call.client, request.request_id()};
  if (auto* repeats = Find(repeated_creates_, key)) return repeats->push_back(call.id);
  if (Status room = lifecycle_.CheckRoomForQp(domain); !room.ok()) {
    return env_.Fail(call.id, room.error());
  }
  if (request.request_id() != 0) repeated_creates_.try_emplace(key);
  const QpRef ref{domain.id(), domain.qps.AddForClient(domain.withdrawals(), call.client)};
  domain.RunJob(job::CreateQp{ref.qp}, [this, ref, key, id = call.id](const auto& created) {
    OnQpCreated(ref, key, id, created);
  });
}

void ReceiveQpCalls::OnQpCreated(QpRef ref, RequestKey request, CallId call,
                                 const Result<uint32_t>& created) {
  const Result<uint32_t> qpn = lifecycle_.FinishCreating(ref, created);
  if (qpn.ok()) domains_.at(ref.domain).clients.RememberAnswer(request.first, request.second, *qpn);
  AnswerCreate(call, qpn);
  if (const auto repeats = repeated_creates_.extract(request)) {
    for (CallId repeat : repeats.mapped()) AnswerCreate(repeat, qpn);
  }
}

void ReceiveQpCalls::AnswerCreate(CallId call, const Result<uint32_t>& qpn) {
  if (!qpn.ok()) return env_.Fail(call, qpn.error());
  v1::CreateReceiveQpReply reply;
  reply.set_qpn(*qpn);
  env_.Reply(call, std::move(reply));
}

void ReceiveQpCalls::Handle(const ClientCall& call, const v1::ModifyReceiveQpRequest& request) {
  const std::optional<QpId> qp = FindQpOrFail(call, request.qpn());
  if (!qp || !env_.StartWaitOrFail(call)) return;
  call.domain.RunJob(
      job::ModifyQp{*qp, request.qpn(), request.attributes(), request.mask(), request.repeated()},
      [this, ref = QpRef{call.domain.id(), *qp}, id = call.id, mask = request.mask(),
       state = request.attributes().qp_state(),
       peer_qpn = request.attributes().dest_qp_num()](const Status& modified) {
        if (!modified.ok()) return env_.Fail(id, modified.error());
        if (const ReceiveQp* old = domains_.FindQp(ref); old && old->live()) {
          ReceiveQpTable& qps = domains_.at(ref.domain).qps;
          qps.SetAttributes(ref.qp,
                            mask & IBV_QP_STATE ? static_cast<ibv_qp_state>(state) : old->state,
                            mask & IBV_QP_DEST_QPN ? peer_qpn : old->peer_qpn);
        }
        env_.Reply(id, v1::ModifyReceiveQpReply());
      });
}

void ReceiveQpCalls::Handle(const ClientCall& call, const v1::QueryReceiveQpRequest& request) {
  const std::optional<QpId> qp = FindQpOrFail(call, request.qpn());
  if (!qp || !env_.StartWaitOrFail(call)) return;
  call.domain.RunJob(job::QueryQp{*qp}, [this, id = call.id](const auto& attributes) {
    if (!attributes.ok()) return env_.Fail(id, attributes.error());
    v1::QueryReceiveQpReply reply;
    *reply.mutable_attributes() = *attributes;
    env_.Reply(id, std::move(reply));
  });
}

void ReceiveQpCalls::Handle(const ClientCall& call, const v1::RegisterReceiveQpRequest& request) {
  const std::optional<QpId> qp = FindQpOrFail(call, request.qpn());
  if (!qp) return;
  call.domain.qps.Register(*qp, call.client);
  env_.Reply(call.id, v1::RegisterReceiveQpReply());
}

void ReceiveQpCalls::Handle(const ClientCall& call, const v1::UnregisterReceiveQpRequest& request) {
  Domain& domain = call.domain;
  if (auto earlier = domain.clients.FindAnswer(call.client, request.request_id())) {
    if (env_.StartWaitOrFail(call)) AnswerUnregister(call, QpId{*earlier});
    return;
  }
  const std::optional<QpId> qp = FindQpOrFail(call, request.qpn());
  if (!qp) return;
  if (!domain.qps.at(*qp).clients.contains(call.client)) {
    return env_.Fail(
        call.id, {EINVAL, StrCat("this client is not registered with receive QP ", request.qpn())});
  }
  domain.clients.RememberAnswer(call.client, request.request_id(), Raw(*qp));
  lifecycle_.UnregisterClient(domain, *qp, call.client);
  AnswerUnregister(call, *qp);
}

void ReceiveQpCalls::AnswerUnregister(const ClientCall& call, QpId id) {
  const QpRef ref{call.domain.id(), id};
  const ReceiveQp* qp = domains_.FindQp(ref);
  if (!qp) return env_.Reply(call.id, v1::UnregisterReceiveQpReply());
  const Time latest = std::min<Time>(call.deadline, env_.now() + env_.settings().timers.max_wait);
  const TimerId timeout = env_.RunAt(latest, [this, call_id = call.id, qpn = qp->qpn] {
    env_.Fail(call_id,
              {ETIMEDOUT,
               StrCat("receive QP ", qpn, " is unregistered, but the device on ", env_.node_name(),
                      " has not stopped it yet. xrcmd keeps trying; see its log")});
  });
  lifecycle_.AfterQpStops(ref, [this, call_id = call.id, timeout] {
    if (env_.CancelTimer(timeout)) env_.Reply(call_id, v1::UnregisterReceiveQpReply());
  });
}

}  // namespace xrcm::daemon
