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

class Messenger;

struct Reporter final : CompletionSink {
  void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                      bool wanted) override {
    // The usual success needs no registers saved.
    if (failure || counter || sources != nullptr || closing) {
      return ReportAndCount(entry, source_id, failure, wanted);
    }
    if (wanted) queue->Push(entry, FI_ADDR_NOTAVAIL);
  }

  [[gnu::noinline]] void ReportAndCount(const fi_cq_tagged_entry& entry, uint64_t source_id,
                                        const Failure& failure, bool wanted) {
    ReportUncounted(entry, source_id, failure, wanted);
    if (counter && !closing) counter->Count(!failure);
  }

  void ReportUncounted(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                       bool wanted) {
    // A cancel or a truncation is the application's own doing.
    if (failure && failure.code != FI_ECANCELED && failure.code != FI_ETRUNC) [[unlikely]]
      TellUser(failure);
    if (failure && !wanted && entry.op_context == nullptr) [[unlikely]] {
      ReportFailureWithoutContext(entry, source_id, failure);
    } else if (wanted || failure) {
      ReportNotice(entry, source_id, failure);
    }
  }

  void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                    const Failure& failure) override {
    if (closing) return;
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    if (sources != nullptr) {
      source = sources->IndexOf(source_id);
      if (source == FI_ADDR_NOTAVAIL && source_id != kNoSource) [[unlikely]]
        return ReportByName(entry, source_id, failure);
    }
    Push(entry, source, failure);
  }

  // For a sender whose id is not in the address vector.
  [[gnu::noinline]] void ReportByName(const fi_cq_tagged_entry& entry, uint64_t source_id,
                                      const Failure& failure);
  [[gnu::cold]] void ReportFailureWithoutContext(fi_cq_tagged_entry entry, uint64_t source_id,
                                                 const Failure& failure);

  void Push(const fi_cq_tagged_entry& entry, fi_addr_t source, const Failure& failure) {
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
  Messenger* senders = nullptr;            // Likewise.
  void* endpoint_context = nullptr;
  bool reports_unknown_sources = false;  // FI_SOURCE_ERR.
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
