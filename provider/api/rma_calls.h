// The forms of fi_rma(3) and fi_atomic(3), each turned into one RmaOperation. Any thread.

#ifndef PROVIDER_API_RMA_CALLS_H_
#define PROVIDER_API_RMA_CALLS_H_

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

#include "provider/api/info.h"

namespace xrcm::ofi {

// What the calls that take flags accept. FI_MORE is a hint, and is ignored. So are the completion
// levels: an operation completes only once it has taken effect at its target.
inline constexpr uint64_t kRmaFlags = kSendOpFlags | FI_REMOTE_CQ_DATA | FI_FENCE | FI_MORE;

extern fi_ops_rma rma_calls;
extern fi_ops_atomic atomic_calls;

int QueryAtomic(fid_domain* domain, fi_datatype datatype, fi_op op, fi_atomic_attr* attr,
                uint64_t flags);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_RMA_CALLS_H_
