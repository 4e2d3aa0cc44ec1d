// libfabric's logging macros, and the provider's record, which they take. Any thread.

#ifndef PROVIDER_COMMON_LOG_H_
#define PROVIDER_COMMON_LOG_H_

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include <cerrno>

namespace xrcm::ofi {

inline constexpr char kProviderName[] = "xrcm";

// InitProvider fills in its versions and entry points.
inline fi_provider provider = {.name = kProviderName};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_LOG_H_
