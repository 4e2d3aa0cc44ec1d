// Where the protocol reports the ends of sends, or of receives. Called under the domain's lock.

#ifndef PROVIDER_PROTOCOL_COMPLETION_SINK_H_
#define PROVIDER_PROTOCOL_COMPLETION_SINK_H_

#include <rdma/fi_eq.h>

#include <cstdint>

#include "provider/common/failure.h"

namespace xrcm::ofi {

// In place of the Address::id of a message's sender.
inline constexpr uint64_t kNoSource = 0;

// Saves making a Failure, with its string, for each success.
inline const Failure kSuccess;

class CompletionSink {
 public:
  // A send or a receive has ended. A success needs a queue entry only if one is `wanted`.
  virtual void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id,
                              const Failure& failure, bool wanted) = 0;
  // An entry that stands for no transfer, and is not counted: the result of a peek, for example.
  virtual void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                            const Failure& failure) = 0;

 protected:
  ~CompletionSink() = default;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_COMPLETION_SINK_H_
