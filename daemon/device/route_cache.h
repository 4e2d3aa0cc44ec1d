// One rail's routes to other nodes. With it, the subnet manager gets one query for each pair of
// nodes, and no more until the fabric changes. The Executor owns one for each rail. Loop
// thread only; the queries run on a worker pool.
#ifndef DAEMON_DEVICE_ROUTE_CACHE_H_
#define DAEMON_DEVICE_ROUTE_CACHE_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/types.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"
#include "verbs_core/path.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

// All that a route depends on.
struct RouteEnds {
  verbs::RailSpec rail;
  verbs::Port local;
  verbs::PortAddress remote;
};

struct Route {
  std::string peer;
  verbs::Port local;
  verbs::Path path;
  std::shared_ptr<const v1::Path> message;  // The same path, as clients are sent it.
};

class RouteCache {
 public:
  // Shared to save memory: when a large MPI job starts, tens of thousands of queued CreateQp jobs
  // each hold a route.
  using SharedRoute = std::shared_ptr<const Route>;
  using Callback = std::function<void(const Result<SharedRoute>&)>;
  using Query = std::function<Result<verbs::Path>(const RouteEnds&)>;  // It may block.

  RouteCache(Loop& loop, WorkerPool& pool, Query query)
      : loop_(loop), pool_(pool), query_(std::move(query)) {}

  // Runs `then` at once if the route is known. Otherwise all who ask for it meanwhile share one
  // query, so they tie up only one thread if the peer does not answer. Failures are not cached.
  // Domains take turns in the pool, and `asker` is the one whose turn this query uses.
  void GetRoute(DomainId asker, const std::string& peer, const RouteEnds& ends, Callback then);
  // Keeps a query that is running, so that a dead peer never ties up a second thread.
  void ForgetPeer(const std::string& peer, Time least_age = {});
  // A query that is running still answers its callers, but is not cached.
  void Clear() { entries_.clear(); }

 private:
  struct Entry {
    RouteEnds ends;
    std::optional<Result<SharedRoute>> route;  // Empty while the query runs.
    std::vector<Callback> waiting;
    Time answered{};
  };

  Result<SharedRoute> RunQuery(const std::string& peer, const RouteEnds& ends) const;

  Loop& loop_;
  WorkerPool& pool_;
  const Query query_;
  // By peer. A peer has several entries only if the rail's domains differ in their settings or
  // their local port, as after a reload: open domains keep the old settings.
  std::map<std::string, std::vector<std::shared_ptr<Entry>>> entries_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_ROUTE_CACHE_H_
