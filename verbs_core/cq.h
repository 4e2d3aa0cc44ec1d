// Completion queues and their channels. handle.h has the rules of ownership. Polling is the
// caller's own business: ibv_poll_cq(cq.get(), ...).
#ifndef VERBS_CORE_CQ_H_
#define VERBS_CORE_CQ_H_

#include <infiniband/verbs.h>

#include "verbs_core/context.h"
#include "verbs_core/handle.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

class CompletionChannel : public Handle<ibv_comp_channel> {
 public:
  CompletionChannel() = default;
  static Result<CompletionChannel> Create(const Context& context);

  // Readable when NextEvent has something.
  int fd() const { return get()->fd; }
  // A CQ that was armed and has completions, or null. Never blocks, and acknowledges the event.
  Result<ibv_cq*> NextEvent() const;

 private:
  using Handle::Handle;
};

class Cq : public Handle<ibv_cq> {
 public:
  Cq() = default;
  // EINVAL for a depth of 0 or past the device's limit.
  static Result<Cq> Create(const Context& context, int depth,
                           const CompletionChannel* channel = nullptr,
                           void* user_context = nullptr);
  static Cq Borrow(ibv_cq* cq) { return Cq(cq, Ownership::kBorrowed); }

  // At least what was asked for.
  int depth() const { return get()->cqe; }
  // Asks for one event on the channel at the next completion.
  Status Arm(bool solicited_only = false) const;

 private:
  using Handle::Handle;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_CQ_H_
