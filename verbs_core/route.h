// Paths to peers, through librdmacm where the fabric has IP. Only the daemon links this; it sends
// finished paths to its clients. Any thread that may block.
#ifndef VERBS_CORE_ROUTE_H_
#define VERBS_CORE_ROUTE_H_

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>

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

// One rail's paths, one for each peer, so that a job's start costs the subnet manager one query
// for each pair of nodes and not one for each QP.
class PathCache {
 public:
  // As ResolvePath. The stored path is used only while all three inputs are unchanged. Callers
  // that miss on one peer together share one resolution, and its error; errors are not stored.
  Result<Path> Get(const std::string& peer, const RailSpec& rail, const Port& local,
                   const PortAddress& remote, std::chrono::milliseconds timeout = kRouteTimeout);
  // After the path has failed a QP's transition.
  void Forget(const std::string& peer);
  // After an event on the port.
  void Clear();

 private:
  struct Entry;

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Entry>> entries_;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_ROUTE_H_
