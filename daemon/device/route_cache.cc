#include "daemon/device/route_cache.h"

#include <algorithm>
#include <utility>

#include "base/try.h"
#include "daemon/device/verbs_convert.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {

void RouteCache::GetRoute(DomainId asker, const std::string& peer, const RouteEnds& ends,
                          Callback then) {
  std::vector<std::shared_ptr<Entry>>& entries = entries_[peer];
  const auto found = std::ranges::find_if(entries, [&](const std::shared_ptr<Entry>& entry) {
    return entry->ends.rail == ends.rail && entry->ends.local == ends.local;
  });
  if (found != entries.end()) {
    Entry& known = **found;
    if (known.ends.remote == ends.remote) {
      if (!known.route) return known.waiting.push_back(std::move(then));
      if (known.route->ok()) return then(Result<SharedRoute>(*known.route));
    }
    entries.erase(found);
  }
  auto entry = std::make_shared<Entry>(Entry{ends, {}, {std::move(then)}});
  entries.push_back(entry);
  pool_.Submit(Raw(asker), [this, peer, ends, entry]() mutable {
    loop_.Post([entry = std::move(entry), route = RunQuery(peer, ends)] {
      entry->route = route;
      entry->answered = SinceBoot();
      for (Callback& waiting : std::exchange(entry->waiting, {})) {
        std::exchange(waiting, nullptr)(route);
      }
    });
  });
}

void RouteCache::ForgetPeer(const std::string& peer, Time least_age) {
  std::erase_if(entries_[peer], [&](const auto& entry) {
    return entry->route.has_value() && SinceBoot() - entry->answered >= least_age;
  });
}

Result<RouteCache::SharedRoute> RouteCache::RunQuery(const std::string& peer,
                                                     const RouteEnds& ends) const {
  XRCM_ASSIGN_OR_RETURN(const verbs::Path path, query_(ends));
  v1::Path message = ToProto(path, verbs::DescribeEnds(ends.local, ends.remote));
  return std::make_shared<const Route>(
      Route{peer, ends.local, path, std::make_shared<const v1::Path>(std::move(message))});
}

}  // namespace xrcm::daemon
