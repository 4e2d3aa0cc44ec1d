#include "daemon/core/tables/directory_table.h"

#include <utility>

#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {

bool Directory::Contains(QueueKey key, QueueId id) const {
  const Entry* entry = Find(queues, key);
  return entry && entry->queue.incarnation() == Raw(id);
}

void DirectoryTable::AddReader(const std::string& node, ClientId client) {
  if (!clients_.at(client).batches_gone_queues) directories_.at(node).readers_of_all.insert(client);
}

const v1::Queue* DirectoryTable::ReadQueue(const std::string& node, QueueKey key, ClientId client) {
  Directory* directory = Find(directories_, node);
  Directory::Entry* entry = directory ? Find(directory->queues, key) : nullptr;
  if (!entry) return nullptr;
  if (!directory->readers_of_all.contains(client)) gone_.AddReader(entry->readers, client);
  return &entry->queue;
}

void DirectoryTable::RemoveReader(ClientId client) {
  for (auto& [node, directory] : directories_) directory.readers_of_all.erase(client);
  gone_.RemoveReader(client);
}

DirectoryTable::Update DirectoryTable::ApplyChanges(const std::string& node,
                                                    const v1::QueueChanges& changes) {
  Directory& directory = directories_.at(node);
  if (changes.reset()) directory.arriving.emplace();
  Directory::Queues& queues = directory.arriving ? *directory.arriving : directory.queues;
  for (const v1::QueueKey& key : changes.withdrawn()) {
    if (auto gone = queues.extract(FromProto(key))) NotifyQueueGone(node, gone.mapped());
  }
  for (const v1::Queue& queue : changes.published()) queues[FromProto(queue.key())].queue = queue;
  if (changes.more()) return Update::kIncomplete;

  directory.epoch = changes.epoch();
  if (!directory.arriving) return Update::kChanged;
  Directory::Queues before =
      std::exchange(directory.queues, *std::exchange(directory.arriving, std::nullopt));
  directory.received = true;
  for (auto& [key, entry] : before) {
    if (directory.Contains(key, QueueId{entry.queue.incarnation()})) {
      directory.queues.at(key).readers = std::move(entry.readers);
    } else {
      NotifyQueueGone(node, entry);
    }
  }
  return Update::kReplaced;
}

void DirectoryTable::NotifyQueueGone(const std::string& node, Directory::Entry& entry) {
  std::vector<ClientId> one_by_one;
  for (const ClientId client : at(node).readers_of_all) {
    if (clients_.at(client).batches_gone_queues) {
      gone_.AddReader(entry.readers, client);
    } else {
      one_by_one.push_back(client);
    }
  }
  gone_.Report(node, entry.queue.incarnation(), entry.readers);
  if (one_by_one.empty()) return;
  v1::Event event;
  event.mutable_queue_gone()->set_node(node);
  *event.mutable_queue_gone()->mutable_key() = entry.queue.key();
  event.mutable_queue_gone()->set_incarnation(entry.queue.incarnation());
  clients_.Notify(one_by_one, std::move(event));
}

}  // namespace xrcm::daemon
