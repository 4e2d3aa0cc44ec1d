// The verbs of CQs, extended CQs and completion channels.

#include <bit>

#include "sim/softhca/lib/cq.h"
#include "sim/softhca/lib/queue_sizes.h"

namespace softhca {
namespace {

struct Channel : Object, ibv_comp_channel {
  Fd socket;
  uint32_t handle;
};

int NextPoll(ibv_cq_ex* verbs) {
  auto& cq = *static_cast<Cq*>(verbs);
  const int got = cq.Poll(1, &cq.current);
  if (got <= 0) return got == 0 ? ENOENT : got;
  cq.status = cq.current.status;
  cq.wr_id = cq.current.wr_id;
  return 0;
}

const ibv_wc& Current(ibv_cq_ex* cq) { return static_cast<Cq*>(cq)->current; }

void InstallPollCalls(ibv_cq_ex& calls) {
  calls.start_poll = [](ibv_cq_ex* cq, ibv_poll_cq_attr* attr) {
    if (attr->comp_mask != 0) return EINVAL;
    std::unique_lock lock(static_cast<Cq*>(cq)->batch);
    const int error = NextPoll(cq);
    if (error == 0) lock.release();
    return error;
  };
  calls.next_poll = NextPoll;
  calls.end_poll = [](ibv_cq_ex* cq) { static_cast<Cq*>(cq)->batch.unlock(); };
  calls.read_opcode = [](ibv_cq_ex* cq) { return Current(cq).opcode; };
  calls.read_vendor_err = [](ibv_cq_ex* cq) { return Current(cq).vendor_err; };
  calls.read_byte_len = [](ibv_cq_ex* cq) { return Current(cq).byte_len; };
  calls.read_imm_data = [](ibv_cq_ex* cq) { return Current(cq).imm_data; };
  calls.read_qp_num = [](ibv_cq_ex* cq) { return Current(cq).qp_num; };
  calls.read_src_qp = [](ibv_cq_ex* cq) { return Current(cq).src_qp; };
  calls.read_wc_flags = [](ibv_cq_ex* cq) { return Current(cq).wc_flags; };
  calls.read_slid = [](ibv_cq_ex* cq) -> uint32_t { return Current(cq).slid; };
  calls.read_sl = [](ibv_cq_ex* cq) { return Current(cq).sl; };
  calls.read_dlid_path_bits = [](ibv_cq_ex* cq) { return Current(cq).dlid_path_bits; };
}

ibv_cq_ex* CreateCq(ibv_context* verbs, ibv_cq_init_attr_ex* init) {
  Context& context = Context::Of(verbs);
  const uint32_t flags = (init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? init->flags : 0;
  if ((init->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ||
      (flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0 ||
      (init->wc_flags & ~uint64_t{IBV_WC_STANDARD_FLAGS}) != 0) {
    return NullWith(EOPNOTSUPP);
  }
  auto* channel = static_cast<Channel*>(init->channel);
  if (init->cqe == 0 || init->cqe > kMaxCqes || init->comp_vector != 0 ||
      (channel != nullptr && channel->context != verbs)) {
    return NullWith(EINVAL);
  }
  const int order = std::bit_width(init->cqe);
  if (const int error = context.CheckUsable()) return NullWith(error);
  PinnedPages ring;
  if (const int error = ring.PinQueue(context.arena(), context.record(), kCqEntryBytes << order)) {
    return NullWith(error);
  }
  const Reply reply = context.Command(
      {.op = Op::kCreateCq, .handle = channel != nullptr ? channel->handle : 0, .value = order});
  if (reply.error != 0) return NullWith(reply.error);

  const uint32_t capacity = (1U << order) - 1;
  auto cq = std::make_unique<Cq>(context, reply.page, capacity);
  cq->pinned = std::move(ring);
  cq->context = verbs;
  cq->channel = channel;
  cq->cq_context = init->cq_context;
  cq->handle = reply.handle;
  cq->cqe = static_cast<int>(capacity);
  InstallPollCalls(*cq);
  return context.Keep(std::move(cq), reply.handle, {channel});
}

}  // namespace

void InstallCqOps(verbs_context& verbs) {
  verbs.create_cq_ex = CreateCq;
  verbs.context.ops.poll_cq = [](ibv_cq* cq, int count, ibv_wc* wc) {
    return Cq::Of(cq)->Poll(count, wc);
  };
  verbs.context.ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
    Cq::Of(cq)->Arm(solicited_only != 0);
    return 0;
  };
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* verbs) {
  Context& context = Context::Of(verbs);
  auto channel = std::make_unique<Channel>();
  const Reply reply = context.Command({Op::kCreateChannel}, -1, &channel->socket);
  if (reply.error != 0) return NullWith(reply.error);
  channel->context = verbs;
  channel->fd = channel->socket.get();
  channel->handle = reply.handle;
  return context.Keep(std::move(channel), reply.handle);
}

int ibv_destroy_comp_channel(ibv_comp_channel* verbs) {
  auto& channel = *static_cast<Channel*>(verbs);
  Context& context = Context::Of(channel.context);
  if (context.HasLostObjects()) return 0;
  if (const int error = context.CheckUnused(channel)) return Result(error);
  context.Command({.op = Op::kDestroyChannel, .handle = channel.handle});
  context.Erase(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* verbs, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  ibv_cq_init_attr_ex init = {static_cast<uint32_t>(cqe), cq_context, channel,
                              static_cast<uint32_t>(comp_vector)};
  return ibv_cq_ex_to_cq(CreateCq(verbs, &init));
}

int ibv_destroy_cq(ibv_cq* verbs) {
  Cq& cq = *Cq::Of(verbs);
  Context& context = Context::Of(cq.context);
  if (context.HasLostObjects()) return 0;
  if (const int error = context.CheckUnused(cq)) return Result(error);
  const Reply reply =
      context.Command({.op = Op::kDestroyCq, .handle = cq.handle},
                      cq.channel != nullptr ? cq.channel->fd : cq.context->async_fd);
  if (reply.error == 0) context.Erase(cq);
  return Result(reply.error);
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  uint32_t type;
  Object* object;
  if (const int error = Context::Of(channel->context).ReadEvent(channel->fd, &type, &object)) {
    return MinusOneIf(error);
  }
  *cq = ibv_cq_ex_to_cq(static_cast<Cq*>(object));
  *cq_context = static_cast<Cq*>(object)->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* verbs, unsigned count) {
  Cq& cq = *Cq::Of(verbs);
  Context::Of(cq.context).Acknowledge(cq, count);
}

}  // extern "C"
}  // namespace softhca
