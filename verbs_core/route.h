// Paths to peers, through librdmacm where the fabric has IP. Only the daemon links this; it sends
// finished paths to its clients. Any thread that may block.
#ifndef VERBS_CORE_ROUTE_H_
#define VERBS_CORE_ROUTE_H_

#include <chrono>

#include "verbs_core/path.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

// Long enough for three ARP requests and a busy subnet manager.
inline constexpr std::chrono::milliseconds kRouteTimeout{5000};

// DirectPath, refined by rdma_resolve_addr and rdma_resolve_route if the rail asks for that and
// two different ports both have an IP address. An error names both GIDs and the step that failed.
Result<Path> ResolvePath(const RailSpec& rail, const Port& local, const PortAddress& remote,
                         std::chrono::milliseconds timeout = kRouteTimeout);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_ROUTE_H_
