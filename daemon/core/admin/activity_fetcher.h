// Asks other daemons what a domain's clients are doing there, so that `xrcctl domain why` can
// follow a wait across nodes. The other end is the peer's ActivityLister. Node owns it. Loop thread
// only.
#ifndef DAEMON_CORE_ADMIN_ACTIVITY_FETCHER_H_
#define DAEMON_CORE_ADMIN_ACTIVITY_FETCHER_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class ActivityFetcher {
 public:
  ActivityFetcher(Environment& env, const DomainTable& domains, PeerLinks& links)
      : env_(env), domains_(domains), links_(links) {}

  void FetchActivity(const Call& call, const v1::FetchActivityRequest& request);
  // Call it after the link to the peer has come up or gone down.
  void AdvanceFetches(const std::string& peer);
  void OnPeerAnswer(const std::string& peer, const v1::ActivityAnswer& answer);

 private:
  struct Fetch {
    Call call;
    v1::DomainKey domain;
    std::set<std::string> unanswered;
    v1::FetchActivityReply reply;
    TimerId timeout{};
  };

  Status CheckRequest(const Call& call, const v1::FetchActivityRequest& request) const;
  void AskPeer(uint64_t id, const std::string& peer);
  void OnTimeout(uint64_t id);
  // These two end the fetch if the peer was the last.
  void RecordFailure(uint64_t id, const std::string& peer, const Error& error);
  void RecordAnswer(uint64_t id, const std::string& peer, v1::NodeActivity activity);

  Environment& env_;
  const DomainTable& domains_;
  PeerLinks& links_;
  std::map<uint64_t, Fetch> fetches_;  // By the id of their queries.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_ACTIVITY_FETCHER_H_
