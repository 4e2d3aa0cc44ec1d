// Sends this node's published queues to the peers that watch them. A watch is a peer's subscription
// to a DomainKey, and holds whether or not that domain exists here. It gets the whole list once,
// and then each change. The other end is that peer's QueueSubscriber. Node owns it. Loop thread
// only.
#ifndef DAEMON_CORE_HANDLERS_QUEUE_PUBLISHER_H_
#define DAEMON_CORE_HANDLERS_QUEUE_PUBLISHER_H_

#include <map>
#include <set>
#include <string>
#include <utility>

#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class QueuePublisher {
 public:
  QueuePublisher(DomainTable& domains, PeerLinks& links) : domains_(domains), links_(links) {}

  void AddWatch(const std::string& peer, const v1::Watch& watch);
  void RemoveWatch(const std::string& peer, uint64_t id);
  void RemoveWatchesOf(const std::string& peer);
  bool idle() const { return by_peer_.empty() && by_domain_.empty(); }

  void AnnouncePublished(const Domain& domain, const v1::Queue& queue);
  void AnnounceWithdrawn(const Domain& domain, const v1::Queue& queue);
  // After the key's domain has opened or ended: sends the whole list to each watcher again.
  void AnnounceDomain(const DomainKey& key);

 private:
  void SendToWatchers(const Domain& domain, v1::PeerReply message);
  void SendWholeList(const std::string& peer, uint64_t watch, const DomainKey& key);

  DomainTable& domains_;
  PeerLinks& links_;
  // A watch is named by its peer and by the id that the peer gave it.
  std::map<std::string, std::map<uint64_t, DomainKey>> by_peer_;
  std::map<DomainKey, std::set<std::pair<std::string, uint64_t>>> by_domain_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QUEUE_PUBLISHER_H_
