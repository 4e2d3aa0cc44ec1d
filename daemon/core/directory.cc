// The copies of other nodes' queue tables. One is kept through a partition: its epoch makes it safe
// however old it is.
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

void TellReaders(Node& node, Domain& domain, const std::string& peer, const v1::Queue& queue) {
  v1::Event event;
  event.mutable_queue_gone()->set_node(peer);
  *event.mutable_queue_gone()->mutable_key() = queue.key();
  event.mutable_queue_gone()->set_incarnation(queue.incarnation());
  for (ClientId reader : domain.directories.at(peer).readers) {
    Notify(node, domain.clients.at(reader), event);
  }
}

void ReplaceTable(Node& node, Domain& domain, const std::string& peer, Directory& directory) {
  for (const auto& [key, queue] : directory.queues) {
    const v1::Queue* now = Find(*directory.arriving, key);
    if (!now || now->incarnation() != queue.incarnation()) TellReaders(node, domain, peer, queue);
  }
  directory.queues = *std::exchange(directory.arriving, std::nullopt);
}

}  // namespace

Directory& DirectoryOf(Node& node, Domain& domain, const std::string& peer) {
  const auto [at, added] = domain.directories.try_emplace(peer);
  if (added) {
    SendWatch(node, domain, peer);
  } else {
    WantLink(node, peer);
  }
  return at->second;
}

void SendWatch(Node& node, const Domain& domain, const std::string& peer) {
  v1::PeerRequest message;
  message.mutable_watch()->set_id(Raw(domain.id));
  *message.mutable_watch()->mutable_domain() = ToWire(domain.key);
  Send(node, peer, std::move(message));
}

void SendUnwatches(Node& node, const Domain& domain) {
  for (const auto& [peer, directory] : domain.directories) {
    v1::PeerRequest message;
    message.set_unwatch(Raw(domain.id));
    Send(node, peer, std::move(message));
  }
}

void ApplyChanges(Node& node, const std::string& peer, const v1::QueueChanges& changes) {
  Domain* domain = node.FindDomain(DomainId{changes.watch()});
  Directory* directory = domain ? Find(domain->directories, peer) : nullptr;
  if (!directory) return;

  if (changes.reset()) directory->arriving.emplace();
  const bool whole_table = directory->arriving.has_value();
  auto& table = whole_table ? *directory->arriving : directory->queues;
  for (const v1::QueueKey& key : changes.withdrawn()) {
    if (auto gone = table.extract(FromWire(key))) TellReaders(node, *domain, peer, gone.mapped());
  }
  for (const v1::Queue& queue : changes.published()) table[FromWire(queue.key())] = queue;
  if (changes.more()) return;

  directory->epoch = changes.epoch();
  if (whole_table) {
    ReplaceTable(node, *domain, peer, *directory);
    directory->received = true;
  }
  if (whole_table && changes.epoch().domain_incarnation() != 0) {
    ForEachConnectionTo(
        *domain, peer,
        [&](const Session& session, const ConnectionSlot& slot, Connection& connection) {
          if (connection.phase == Connection::kWaitingForDomain) {
            AskPeer(node, session, slot, connection);
          }
        });
  }
  RecheckLookups(node, *domain, peer);
}

}  // namespace xrcm::daemon
