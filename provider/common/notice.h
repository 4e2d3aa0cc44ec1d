// Tells the user of a failure on standard error, since an MPI shows only its own error code. Any
// thread.
//
// All ranks of a job tend to fail alike. So a process prints a line for each error code at most
// once a minute, and not at all if another rank of its launch on this node has done so.

#ifndef PROVIDER_COMMON_NOTICE_H_
#define PROVIDER_COMMON_NOTICE_H_

#include "provider/common/failure.h"

namespace xrcm::ofi {

// The message should name the peer, the cause and the remedy. It may hold any bytes.
[[gnu::cold]] void TellUser(const Failure& failure) noexcept;

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_NOTICE_H_
