#include "verbs_core/cq.h"

#include <fcntl.h>

#include <cerrno>

#include "base/try.h"
#include "verbs_core/sizes.h"

namespace xrcm::verbs {

Result<CompletionChannel> CompletionChannel::Create(const Context& context) {
  CompletionChannel channel(ibv_create_comp_channel(context.get()));
  if (!channel || fcntl(channel.fd(), F_SETFL, O_NONBLOCK) != 0) {
    const int code = errno;
    return SystemError(code, "create a completion channel on " + context.name());
  }
  return channel;
}

Result<ibv_cq*> CompletionChannel::NextEvent() const {
  ibv_cq* cq = nullptr;
  void* user_context = nullptr;
  if (ibv_get_cq_event(get(), &cq, &user_context) != 0) {
    const int code = errno;
    if (code == EAGAIN) return static_cast<ibv_cq*>(nullptr);
    return SystemError(code, "read the " + Describe(get()));
  }
  ibv_ack_cq_events(cq, 1);
  return cq;
}

Result<Cq> Cq::Create(const Context& context, int depth, const CompletionChannel* channel,
                      void* user_context) {
  XRCM_RETURN_IF_ERROR(CheckSize(context, "CQ depth", depth, context.limits().max_cqe));
  Cq cq(ibv_create_cq(context.get(), depth, user_context, channel ? channel->get() : nullptr, 0));
  if (const int code = errno; !cq) {
    return SystemError(code,
                       "create a CQ of " + std::to_string(depth) + " entries on " + context.name(),
                       MemoryAdvice(code));
  }
  return cq;
}

Status Cq::Arm(bool solicited_only) const {
  if (const int result = ibv_req_notify_cq(get(), solicited_only); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "arm the " + Describe(get()));
  }
  return {};
}

}  // namespace xrcm::verbs
