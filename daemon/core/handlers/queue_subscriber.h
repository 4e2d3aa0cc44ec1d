// Asks peers for the queues that they publish in a domain, which then arrive in the domain's
// DirectoryTable. The other end is the peer's QueuePublisher. Such a subscription is called a
// watch, and has the local domain's id. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_QUEUE_SUBSCRIBER_H_
#define DAEMON_CORE_HANDLERS_QUEUE_SUBSCRIBER_H_

#include <string>

#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain.h"

namespace xrcm::daemon {

class QueueSubscriber {
 public:
  explicit QueueSubscriber(PeerLinks& links) : links_(links) {}

  // Gives the domain a directory for the peer, unless it has one, and dials the peer if need be.
  void Subscribe(Domain& domain, const std::string& peer);
  // A watch ends with its stream, so call this on each new stream to the peer.
  void Resubscribe(const Domain& domain, const std::string& peer);
  void UnsubscribeAll(const Domain& domain);

 private:
  PeerLinks& links_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QUEUE_SUBSCRIBER_H_
