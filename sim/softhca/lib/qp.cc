#include "sim/softhca/lib/qp.h"

#include <cstdlib>

#include "sim/softhca/lib/domains.h"
#include "sim/softhca/lib/queue_sizes.h"

namespace softhca {
namespace {

bool IsShared(const ibv_qp* qp) { return qp->qp_type == IBV_QPT_XRC_RECV; }

void AbortIfOpened(ibv_qp* qp, const char* deed) {
  if (!IsShared(qp) || !static_cast<SharedQp*>(qp)->opened) return;
  Warn(
      "%s QP 0x%x, whose handle came from ibv_open_qp. mlx5 crashes here, because such a "
      "handle has no doorbell record. Move the QP to ERR, and release the handle by closing "
      "its context",
      deed, qp->qp_num);
  std::abort();
}

ibv_qp* KeepSharedQp(ibv_xrcd* xrcd, void* qp_context, const Request& request) {
  Context& context = Context::Of(xrcd->context);
  const Reply reply = context.Command(request);
  if (reply.error != 0) return NullWith(reply.error);
  auto qp = std::make_unique<SharedQp>();
  qp->opened = request.op == Op::kOpenQp;
  static_cast<ibv_qp&>(*qp) = {.context = xrcd->context,
                               .qp_context = qp_context,
                               .handle = reply.handle,
                               .qp_num = reply.number,
                               .state = qp->opened ? IBV_QPS_UNKNOWN : IBV_QPS_RESET,
                               .qp_type = IBV_QPT_XRC_RECV};
  return context.Keep(std::move(qp), reply.handle, {static_cast<Xrcd*>(xrcd)});
}

ibv_qp* OpenQp(ibv_context* verbs, ibv_qp_open_attr* attr) {
  constexpr uint32_t kRequired =
      IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  if (!Context::Of(verbs).node().xrc || attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED) {
    return NullWith(EOPNOTSUPP);
  }
  if ((attr->comp_mask & kRequired) != kRequired || attr->qp_type != IBV_QPT_XRC_RECV ||
      attr->xrcd == nullptr || attr->xrcd->context != verbs) {
    return NullWith(EINVAL);
  }
  return KeepSharedQp(
      attr->xrcd, (attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0 ? attr->qp_context : nullptr,
      {.op = Op::kOpenQp,
       .handle = static_cast<Xrcd*>(attr->xrcd)->handle,
       .number = attr->qp_num});
}

int CheckWorkQpRequest(ibv_context* verbs, const ibv_qp_init_attr_ex& init) {
  const auto ours = [verbs](const auto* object) {
    return object != nullptr && object->context == verbs;
  };
  if ((init.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || !ours(init.pd) || !ours(init.send_cq)) {
    return EINVAL;
  }
  if (init.qp_type == IBV_QPT_RC) {
    const bool plain =
        init.srq == nullptr || (ours(init.srq) && static_cast<Srq*>(init.srq)->cq == nullptr);
    if (!plain || !ours(init.recv_cq)) return EINVAL;
  }
  return Context::Of(verbs).CheckUsable();
}

ibv_qp* CreateWorkQp(ibv_context* verbs, ibv_qp_init_attr_ex& init) {
  Context& context = Context::Of(verbs);
  if (const int error = CheckWorkQpRequest(verbs, init)) return NullWith(error);
  const std::optional<QpSizes> sizes = SizeQp(init);
  if (!sizes) return NullWith(EINVAL);
  if (const int error = context.retrier().Start()) return NullWith(error);
  const bool rc = init.qp_type == IBV_QPT_RC;
  Cq* send_cq = Cq::Of(init.send_cq);
  Cq* recv_cq = rc ? Cq::Of(init.recv_cq) : nullptr;
  Srq* srq = rc ? static_cast<Srq*>(init.srq) : nullptr;
  const bool owns_queue = rc && srq == nullptr;

  auto qp = std::make_unique<WorkQp>();
  if (const int error = qp->pinned.PinQueue(context.arena(), context.record(), sizes->ring_bytes)) {
    return NullWith(error);
  }
  qp->cap = sizes->cap;
  const uint32_t depth = qp->cap.max_recv_wr;
  Request request = {.op = Op::kCreateQp,
                     .page = send_cq->page(),
                     .value = init.qp_type,
                     .pd = init.pd->handle,
                     .shape = ReceiveQueue::Shape(depth, depth, qp->cap.max_recv_sge)};
  if (rc) {
    qp->sink = recv_cq->NewSink();
    request.sink = {owns_queue ? 0 : srq->queue->page(), recv_cq->page(), qp->sink};
  }
  const Reply reply = context.Command(request);
  if (reply.error != 0) return NullWith(reply.error);

  qp->qp_base = {.context = verbs,
                 .qp_context = init.qp_context,
                 .pd = init.pd,
                 .send_cq = init.send_cq,
                 .recv_cq = rc ? init.recv_cq : nullptr,
                 .srq = srq,
                 .handle = reply.handle,
                 .qp_num = reply.number,
                 .state = IBV_QPS_RESET,
                 .qp_type = init.qp_type};
  qp->signal_all = init.sq_sig_all;
  qp->serial = reply.serial;
  qp->sends.emplace(context, *send_cq, reply, qp->cap, init.sq_sig_all != 0);
  if (owns_queue) qp->receives.emplace(context, reply.page, depth);
  if (rc) recv_cq->AddSink(qp->sink, owns_queue ? &*qp->receives : srq->queue.get(), 0);
  if ((init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) InstallWorkBuilder(*qp);
  init.cap = qp->cap;
  auto* pd = static_cast<Pd*>(init.pd);
  return &context.Keep(std::move(qp), reply.handle, {pd, send_cq, recv_cq, srq})->qp_base;
}

ibv_qp* CreateQp(ibv_context* verbs, ibv_qp_init_attr_ex* init) {
  constexpr uint32_t kKnown = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                              IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  const auto has = [init](uint32_t bits) { return (init->comp_mask & bits) != 0; };
  const bool xrc = init->qp_type == IBV_QPT_XRC_SEND || init->qp_type == IBV_QPT_XRC_RECV;
  if (has(~kKnown) || (has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && init->create_flags != 0) ||
      (has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && (init->send_ops_flags & ~kSendOps) != 0) ||
      (xrc ? !Context::Of(verbs).node().xrc : init->qp_type != IBV_QPT_RC)) {
    return NullWith(EOPNOTSUPP);
  }
  if (init->qp_type != IBV_QPT_XRC_RECV) return CreateWorkQp(verbs, *init);

  // A PD, CQs and capacities are ignored: librdmacm and perftest pass them.
  if (!has(IBV_QP_INIT_ATTR_XRCD) || init->xrcd == nullptr || init->xrcd->context != verbs) {
    return NullWith(EINVAL);
  }
  return KeepSharedQp(init->xrcd, init->qp_context,
                      {.op = Op::kCreateQp,
                       .handle = static_cast<Xrcd*>(init->xrcd)->handle,
                       .value = IBV_QPT_XRC_RECV});
}

int PostSend(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  if (!IsShared(qp)) return WorkQp::Of(qp).sends->Post(wr, bad_wr);
  *bad_wr = wr;
  return Result(EINVAL);
}

int PostReceive(ibv_qp* verbs, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Context& context = Context::Of(verbs->context);
  const QpRecord& record = *context.arena().Qp(context.device(), verbs->qp_num);
  if (IsShared(verbs) || !WorkQp::Of(verbs).receives ||
      record.status.load().state == IBV_QPS_RESET) {
    *bad_wr = wr;
    return Result(EINVAL);
  }
  WorkQp& qp = WorkQp::Of(verbs);
  const int error = qp.receives->Post(wr, bad_wr);
  // Either the broker's flush sees these requests, or this sees the state that it has set.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (record.status.load().state == IBV_QPS_ERR) {
    context.Command({.op = Op::kFailQp,
                     .node = context.device().node,
                     .rail = context.device().rail,
                     .number = verbs->qp_num,
                     .serial = qp.serial,
                     .value = kNoEvent});
  }
  return error;
}

// Brings the queues in line with a change that the broker has made.
void FollowModify(WorkQp& qp, const ibv_qp_attr& attr, int mask, uint32_t serial) {
  if ((mask & IBV_QP_SQ_PSN) != 0) qp.sends->SetPsn(attr.sq_psn);
  if ((mask & IBV_QP_STATE) == 0) return;
  if (attr.qp_state == IBV_QPS_ERR) qp.sends->Retry(Clock::now());
  if (attr.qp_state != IBV_QPS_RESET) return;
  qp.serial = serial;
  qp.sends->Reset(serial);
  if (qp.qp_base.recv_cq != nullptr) Cq::Of(qp.qp_base.recv_cq)->DiscardReceives(qp.sink);
  if (qp.receives) qp.receives->Clear();
}

}  // namespace

Object& ObjectOf(ibv_qp* qp) {
  if (IsShared(qp)) return *static_cast<SharedQp*>(qp);
  return WorkQp::Of(qp);
}

void InstallQpOps(verbs_context& verbs) {
  verbs.create_qp_ex = CreateQp;
  verbs.open_qp = OpenQp;
  verbs.context.ops.post_send = PostSend;
  verbs.context.ops.post_recv = PostReceive;
}

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  ibv_qp_init_attr_ex extended = {init->qp_context, init->send_cq,       init->recv_cq,
                                  init->srq,        init->cap,           init->qp_type,
                                  init->sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
  ibv_qp* qp = CreateQp(pd->context, &extended);
  init->cap = extended.cap;
  return qp;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  return !IsShared(qp) && WorkQp::Of(qp).wr_start != nullptr ? &WorkQp::Of(qp) : nullptr;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask) {
  const Reply reply =
      Context::Of(qp->context)
          .Command({.op = Op::kModifyQp, .handle = qp->handle, .value = mask, .attr = *attr});
  if (reply.error != 0) return Result(reply.error);
  if ((mask & IBV_QP_STATE) != 0) {
    if (attr->qp_state == IBV_QPS_RESET) AbortIfOpened(qp, "ibv_modify_qp has reset");
    qp->state = attr->qp_state;
  }
  if (!IsShared(qp)) FollowModify(WorkQp::Of(qp), *attr, mask, reply.serial);
  return 0;
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask, ibv_qp_init_attr* init) {
  Context& context = Context::Of(qp->context);
  if (const int error = context.CheckUsable()) return Result(error);
  const QpRecord& record = *context.arena().Qp(context.device(), qp->qp_num);
  const QpStatus status = record.status.load();
  *attr = record.attr;
  attr->qp_state = attr->cur_qp_state = static_cast<ibv_qp_state>(status.state);
  attr->rq_psn = status.expected_psn;
  *init = {qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, {}, qp->qp_type};
  if (!IsShared(qp)) {
    WorkQp& work = WorkQp::Of(qp);
    attr->sq_psn = work.sends->psn();
    attr->cap = init->cap = work.cap;
    init->sq_sig_all = work.signal_all;
  }
  if ((mask & IBV_QP_STATE) != 0) qp->state = attr->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  Context& context = Context::Of(qp->context);
  if (context.HasLostObjects()) {
    AbortIfOpened(qp, "ibv_destroy_qp was called on");
    return 0;
  }
  if (const int error = context.CheckUsable()) return Result(error);
  WorkQp* work = IsShared(qp) ? nullptr : &WorkQp::Of(qp);
  if (work != nullptr) {
    // No retry may be under way once the number is another QP's.
    context.retrier().Forget(&*work->sends);
    work->sends->Reset(work->serial);
  }
  const Reply reply =
      context.Command({.op = Op::kDestroyQp, .handle = qp->handle}, qp->context->async_fd);
  if (reply.error != 0) return Result(reply.error);
  AbortIfOpened(qp, "ibv_destroy_qp was called on");
  if (qp->recv_cq != nullptr) {
    context.remote_memory().Revoke(std::nullopt);
    Cq::Of(qp->recv_cq)->RemoveSink(work->sink);
  }
  context.Erase(ObjectOf(qp));
  return 0;
}

}  // extern "C"
}  // namespace softhca
