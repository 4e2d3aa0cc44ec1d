// Reports the completions of one direction of an endpoint to the queue and the counter that are
// bound to it. Used under the domain's lock.

#ifndef PROVIDER_REPORTER_H_
#define PROVIDER_REPORTER_H_

#include "provider/completion_queue.h"
#include "provider/counter.h"

namespace xrcm::ofi {

struct Reporter {
  // An operation has ended. A failure gets an entry even if none was `wanted`.
  void Complete(const fi_cq_tagged_entry& entry, fi_addr_t source, const Failure& failure,
                bool wanted) const {
    if (wanted || failure) Tell(entry, source, failure);
    if (counter && !closing) counter->Count(!failure);
  }

  // An entry that does not stand for a transfer.
  void Tell(const fi_cq_tagged_entry& entry, fi_addr_t source, const Failure& failure) const {
    if (closing) return;
    if (failure) {
      queue->Push(entry, source, failure);
    } else {
      queue->Push(entry, source);
    }
  }

  Use<CompletionQueue> queue;
  Use<Counter> counter;
  bool selective = false;
  bool closing = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_REPORTER_H_
