// The many forms of libfabric's data transfer calls, each turned into one Operation. Any thread.

#ifndef PROVIDER_API_CALLS_H_
#define PROVIDER_API_CALLS_H_

#include <rdma/fi_endpoint.h>

namespace xrcm::ofi {

// Fills in the msg, tagged, rma, atomic and collective tables of a Handle.
void SetTransferCalls(fid_ep& handle);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_CALLS_H_
