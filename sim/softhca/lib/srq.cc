// The verbs of plain and XRC SRQs.

#include "sim/softhca/lib/cq.h"
#include "sim/softhca/lib/domains.h"
#include "sim/softhca/lib/queue_sizes.h"
#include "sim/softhca/lib/receive_queue.h"

namespace softhca {
namespace {

int CheckSrqRequest(const Context& context, const ibv_srq_init_attr_ex& init, ibv_srq_type type) {
  constexpr uint32_t kForXrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  if (init.comp_mask >= IBV_SRQ_INIT_ATTR_TM || type > IBV_SRQT_XRC) return EOPNOTSUPP;
  if ((init.comp_mask & IBV_SRQ_INIT_ATTR_PD) == 0 || init.pd == nullptr) return EINVAL;
  if (type == IBV_SRQT_XRC &&
      ((init.comp_mask & kForXrc) != kForXrc || init.xrcd == nullptr || init.cq == nullptr ||
       init.xrcd->context != init.pd->context || init.cq->context != init.pd->context)) {
    return EINVAL;
  }
  return &Context::Of(init.pd->context) == &context ? context.CheckUsable() : EINVAL;
}

ibv_srq* CreateSrq(ibv_context* verbs, ibv_srq_init_attr_ex* init) {
  Context& context = Context::Of(verbs);
  const ibv_srq_type type =
      (init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 ? init->srq_type : IBV_SRQT_BASIC;
  if (const int error = CheckSrqRequest(context, *init, type)) return NullWith(error);
  const std::optional<SrqSizes> sizes = SizeSrq(init->attr);
  if (!sizes) return NullWith(EINVAL);
  if (const int error = context.retrier().Start()) return NullWith(error);

  auto srq = std::make_unique<Srq>();
  if (const int error =
          srq->pinned.PinQueue(context.arena(), context.record(), sizes->ring_bytes)) {
    return NullWith(error);
  }
  const uint32_t depth = sizes->attr.max_wr;
  Request request = {.op = Op::kCreateSrq,
                     .pd = init->pd->handle,
                     .shape = ReceiveQueue::Shape(depth, init->attr.max_wr, sizes->attr.max_sge)};
  auto* xrcd = type == IBV_SRQT_XRC ? static_cast<Xrcd*>(init->xrcd) : nullptr;
  if (xrcd != nullptr) {
    srq->cq = Cq::Of(init->cq);
    srq->sink = srq->cq->NewSink();
    request.handle = xrcd->handle;
    request.sink = {.cq = srq->cq->page(), .id = srq->sink};
  }
  const Reply reply = context.Command(request);
  if (reply.error != 0) return NullWith(reply.error);

  srq->context = verbs;
  srq->srq_context = init->srq_context;
  srq->pd = init->pd;
  srq->handle = reply.handle;
  srq->number = reply.number;
  srq->queue = std::make_unique<ReceiveQueue>(context, reply.page, depth);
  srq->sizes = sizes->attr;
  init->attr.max_wr = srq->sizes.max_wr;
  init->attr.max_sge = srq->sizes.max_sge;
  Cq* cq = srq->cq;
  if (cq != nullptr) cq->AddSink(srq->sink, srq->queue.get(), srq->number);
  return context.Keep(std::move(srq), reply.handle, {static_cast<Pd*>(init->pd), xrcd, cq});
}

}  // namespace

void InstallSrqOps(verbs_context& verbs) {
  verbs.create_srq_ex = CreateSrq;
  verbs.get_srq_num = [](ibv_srq* verbs, uint32_t* number) {
    const auto& srq = *static_cast<Srq*>(verbs);
    if (srq.cq == nullptr) return EOPNOTSUPP;
    *number = srq.number;
    return 0;
  };
  verbs.context.ops.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
    return static_cast<Srq*>(srq)->queue->Post(wr, bad_wr);
  };
}

extern "C" {

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  ibv_srq_init_attr_ex extended = {.srq_context = init->srq_context,
                                   .attr = init->attr,
                                   .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                                   .pd = pd};
  ibv_srq* srq = CreateSrq(pd->context, &extended);
  init->attr = extended.attr;
  return srq;
}

int ibv_modify_srq(ibv_srq* verbs, ibv_srq_attr* attr, int mask) {
  const auto& srq = *static_cast<Srq*>(verbs);
  if (const int error = Context::Of(srq.context).CheckUsable()) return Result(error);
  if ((mask & ~IBV_SRQ_LIMIT) != 0) return Result(EINVAL);  // mlx5 cannot resize either.
  if (mask == 0) return 0;
  if (attr->srq_limit > srq.sizes.max_wr) return Result(EINVAL);
  srq.queue->header().limit = attr->srq_limit;
  return 0;
}

int ibv_query_srq(ibv_srq* verbs, ibv_srq_attr* attr) {
  const auto& srq = *static_cast<Srq*>(verbs);
  if (const int error = Context::Of(srq.context).CheckUsable()) return Result(error);
  *attr = {srq.sizes.max_wr, srq.sizes.max_sge, srq.queue->header().limit};
  return 0;
}

int ibv_destroy_srq(ibv_srq* verbs) {
  auto& srq = *static_cast<Srq*>(verbs);
  Context& context = Context::Of(srq.context);
  if (context.HasLostObjects()) return 0;
  if (const int error = context.CheckUnused(srq)) return Result(error);
  const Reply reply =
      context.Command({.op = Op::kDestroySrq, .handle = srq.handle}, srq.context->async_fd);
  if (reply.error != 0) return Result(reply.error);
  context.remote_memory().Revoke(std::nullopt);
  if (srq.cq != nullptr) srq.cq->OrphanSink(srq.sink);
  context.Erase(srq);
  return 0;
}

}  // extern "C"
}  // namespace softhca
