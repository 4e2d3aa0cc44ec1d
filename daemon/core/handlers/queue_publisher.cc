#include "daemon/core/handlers/queue_publisher.h"

#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

// A peer needs one watch for each of its domains.
constexpr size_t kMaxWatchesPerPeer = 65536;
constexpr int kQueuesPerMessage = 1024;

// A message without an epoch says that there is no such domain.
v1::PeerReply NewChanges(const Domain* domain, uint64_t watch = 0) {
  v1::PeerReply message;
  v1::QueueChanges& changes = *message.mutable_queues();
  changes.set_watch(watch);
  if (domain) {
    changes.mutable_epoch()->set_domain_incarnation(Raw(domain->id()));
    changes.mutable_epoch()->set_withdrawals(domain->withdrawals());
  }
  return message;
}

}  // namespace

void QueuePublisher::AddWatch(const std::string& peer, const v1::Watch& watch) {
  const DomainKey key = FromProto(watch.domain());
  if (FindOrEmpty(by_peer_, peer).size() >= kMaxWatchesPerPeer) {
    return links_.RejectInbound(peer, "too many watches");
  }
  if (std::max(key.name.size(), key.rail.size()) > protocol::kMaxNameBytes) {
    return links_.RejectInbound(peer, "a name is too long");
  }
  RemoveWatch(peer, watch.id());
  by_peer_[peer][watch.id()] = key;
  by_domain_[key].emplace(peer, watch.id());
  SendWholeList(peer, watch.id(), key);
}

void QueuePublisher::RemoveWatch(const std::string& peer, uint64_t id) {
  const DomainKey* key = Find(FindOrEmpty(by_peer_, peer), id);
  if (!key) return;
  EraseFromGroup(by_domain_, *key, std::pair(peer, id));
  EraseFromGroup(by_peer_, peer, id);
}

void QueuePublisher::RemoveWatchesOf(const std::string& peer) {
  while (const auto* watches = Find(by_peer_, peer)) RemoveWatch(peer, watches->begin()->first);
}

void QueuePublisher::AnnouncePublished(const Domain& domain, const v1::Queue& queue) {
  v1::PeerReply message = NewChanges(&domain);
  *message.mutable_queues()->add_published() = queue;
  SendToWatchers(domain, std::move(message));
}

void QueuePublisher::AnnounceWithdrawn(const Domain& domain, const v1::Queue& queue) {
  v1::PeerReply message = NewChanges(&domain);
  *message.mutable_queues()->add_withdrawn() = queue.key();
  SendToWatchers(domain, std::move(message));
}

void QueuePublisher::SendToWatchers(const Domain& domain, v1::PeerReply message) {
  for (const auto& [peer, watch] : FindOrEmpty(by_domain_, domain.key())) {
    message.mutable_queues()->set_watch(watch);
    links_.SendReply(peer, message);
  }
}

void QueuePublisher::AnnounceDomain(const DomainKey& key) {
  for (const auto& [peer, watch] : FindOrEmpty(by_domain_, key)) SendWholeList(peer, watch, key);
}

void QueuePublisher::SendWholeList(const std::string& peer, uint64_t watch, const DomainKey& key) {
  const Domain* domain = domains_.FindByKey(key);
  if (domain && !domain->open()) domain = nullptr;
  v1::PeerReply message = NewChanges(domain, watch);
  message.mutable_queues()->set_reset(true);
  if (domain) {
    for (const auto& [queue_key, id] : domain->queues.by_key()) {
      if (message.queues().published_size() == kQueuesPerMessage) {
        message.mutable_queues()->set_more(true);
        links_.SendReply(peer, std::exchange(message, NewChanges(domain, watch)));
      }
      *message.mutable_queues()->add_published() = domain->queues.at(id).entry;
    }
  }
  links_.SendReply(peer, std::move(message));
}

}  // namespace xrcm::daemon
