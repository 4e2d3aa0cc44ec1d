// Reports the completions of one direction of an endpoint to the queue and the counter that are
// bound to it. The Endpoint owns it. Used under the domain's lock.

#ifndef PROVIDER_API_REPORTER_H_
#define PROVIDER_API_REPORTER_H_

#include "provider/api/address_vector.h"
#include "provider/api/completion_queue.h"
#include "provider/api/counter.h"
#include "provider/common/notice.h"
#include "provider/protocol/completion_sink.h"

namespace xrcm::ofi {

struct Reporter final : CompletionSink {
  void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                      bool wanted) override {
    ReportUncounted(entry, source_id, failure, wanted);
    if (counter && !closing) counter->Count(!failure);
  }

  void ReportUncounted(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                       bool wanted) {
    // A cancel or a truncation is the application's own doing.
    if (failure && failure.code != FI_ECANCELED && failure.code != FI_ETRUNC) [[unlikely]]
      TellUser(failure);
    if (failure && !wanted && entry.op_context == nullptr) [[unlikely]] {
      // Nobody waits for this operation, as for an inject, and nothing names it. Open MPI before
      // 4.1.8 and 5.0.10 would dereference an entry's null context. A failed read ends its job.
      if (!closing) queue->PushErrorWithoutEntry(failure.code);
    } else if (wanted || failure) {
      ReportNotice(entry, source_id, failure);
    }
  }

  void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                    const Failure& failure) override {
    if (closing) return;
    const fi_addr_t source = sources != nullptr ? sources->IndexOf(source_id) : FI_ADDR_NOTAVAIL;
    if (failure) [[unlikely]] {
      queue->Push(entry, source, failure);
    } else {
      queue->Push(entry, source);
    }
  }

  bool ReportsTo(const Parent& object) const {
    return queue.get() == &object || counter.get() == &object;
  }

  Use<CompletionQueue> queue;
  Use<Counter> counter;
  const AddressVector* sources = nullptr;  // Only for receives, with FI_SOURCE.
  bool selective = false;
  bool closing = false;  // The application wants to hear no more.
};

// The same for the one-sided operations that an endpoint starts, or for those that it serves. They
// share the queue of its sends or of its receives, and have counters of their own.
struct RmaReporter final : CompletionSink {
  explicit RmaReporter(Reporter& of_direction) : direction(of_direction) {}

  void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                      bool wanted) override {
    if (direction.queue) direction.ReportUncounted(entry, source_id, failure, wanted);
    const Use<Counter>& counter = (entry.flags & (FI_READ | FI_REMOTE_READ)) != 0 ? reads : writes;
    if (counter && !direction.closing) counter->Count(!failure);
  }
  void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                    const Failure& failure) override {
    direction.ReportNotice(entry, source_id, failure);
  }

  bool ReportsTo(const Parent& object) const {
    return reads.get() == &object || writes.get() == &object;
  }

  Reporter& direction;
  Use<Counter> reads, writes;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_REPORTER_H_
