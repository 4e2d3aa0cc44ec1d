// Reports what this node's clients are doing, to local callers and to other daemons. The core knows
// who the clients are, and has its owner read their counters and their processes' states. Node owns
// it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_ACTIVITY_LISTER_H_
#define DAEMON_CORE_ADMIN_ACTIVITY_LISTER_H_

#include <set>
#include <string>

#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class ActivityLister {
 public:
  ActivityLister(Environment& env, DomainTable& domains, PeerLinks& links)
      : env_(env), domains_(domains), links_(links) {}

  void ListActivity(const Call& call, const v1::ListRequest& request);
  void OnPeerQuery(const std::string& peer, const v1::ActivityQuery& query);

 private:
  void StartRead(effect::ReadActivity read);
  void AnswerPeer(const std::string& peer, uint64_t query, v1::NodeActivity activity);

  Environment& env_;
  DomainTable& domains_;
  PeerLinks& links_;
  std::multiset<uint32_t> reads_;  // The user of each read that is under way.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_ACTIVITY_LISTER_H_
