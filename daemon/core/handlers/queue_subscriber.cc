#include "daemon/core/handlers/queue_subscriber.h"

#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {

void QueueSubscriber::Subscribe(Domain& domain, const std::string& peer) {
  if (domain.directories.Add(peer)) {
    Resubscribe(domain, peer);
  } else {
    links_.EnsureDialled(peer);
  }
}

void QueueSubscriber::Resubscribe(const Domain& domain, const std::string& peer) {
  if (!domain.directories.Contains(peer)) return;
  v1::PeerRequest message;
  message.mutable_watch()->set_id(Raw(domain.id()));
  *message.mutable_watch()->mutable_domain() = ToProto(domain.key());
  links_.SendRequest(peer, std::move(message));
}

void QueueSubscriber::UnsubscribeAll(const Domain& domain) {
  v1::PeerRequest message;
  message.set_unwatch(Raw(domain.id()));
  for (const auto& [peer, directory] : domain.directories.all()) links_.SendRequest(peer, message);
}

}  // namespace xrcm::daemon
