// The Admin calls that list what the node has. A caller who is not privileged sees only its own
// domains. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_LISTER_H_
#define DAEMON_CORE_ADMIN_LISTER_H_

#include "daemon/core/admin/rail_status.h"
#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class Lister {
 public:
  Lister(Environment& env, const DomainTable& domains, const PeerLinks& links, RailStatus& rails)
      : env_(env), domains_(domains), links_(links), rails_(rails) {}

  void ListDevices(const Call& call, const v1::ListRequest& request);
  void ListDomains(const Call& call, const v1::ListRequest& request);
  void ListClients(const Call& call, const v1::ListRequest& request);
  void ListQueues(const Call& call, const v1::ListRequest& request);
  void ListQps(const Call& call, const v1::ListRequest& request);
  void ListConnections(const Call& call, const v1::ListRequest& request);
  void ListPeers(const Call& call, const v1::ListRequest& request);

 private:
  Environment& env_;
  const DomainTable& domains_;
  const PeerLinks& links_;
  RailStatus& rails_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_LISTER_H_
