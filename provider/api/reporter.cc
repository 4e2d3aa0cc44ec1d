#include "provider/api/reporter.h"

#include "provider/protocol/messenger.h"

namespace xrcm::ofi {

// A sender that has a service is in the address vector under its service name.
void Reporter::ReportByName(const fi_cq_tagged_entry& entry, uint64_t source_id,
                            const Failure& failure) {
  const Address name = senders->AddressOf(source_id).PublicName();
  const fi_addr_t source = sources->IndexOf(name.id);
  if (source == FI_ADDR_NOTAVAIL && reports_unknown_sources && !failure) {
    queue->PushUnknownSource(entry, name);
  } else {
    Push(entry, source, failure);
  }
}

// Nobody waits for this operation, as for an inject, so the endpoint's context names it. Open MPI
// before 4.1.8 and 5.0.10 would dereference an entry's null context. A failed read ends its job.
void Reporter::ReportFailureWithoutContext(fi_cq_tagged_entry entry, uint64_t source_id,
                                           const Failure& failure) {
  entry.op_context = endpoint_context;
  if (entry.op_context != nullptr) return ReportNotice(entry, source_id, failure);
  if (!closing) queue->PushErrorWithoutEntry(failure.code);
}

}  // namespace xrcm::ofi
