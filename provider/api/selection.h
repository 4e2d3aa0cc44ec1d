// Finds out whether the user has asked for this provider by name. libfabric calls every provider's
// fi_getinfo, and one that nobody asked for must step aside in silence. Any thread.

#ifndef PROVIDER_API_SELECTION_H_
#define PROVIDER_API_SELECTION_H_

#include <rdma/fabric.h>

namespace xrcm::ofi {

// Looks at the hints, and at the settings of libfabric, Open MPI and Intel MPI. MPICH has none of
// its own.
bool WasAskedFor(const fi_info& hints);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_SELECTION_H_
