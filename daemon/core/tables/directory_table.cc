#include "daemon/core/tables/directory_table.h"

#include <utility>

#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {

bool Directory::Contains(QueueKey key, QueueId id) const {
  const v1::Queue* queue = Find(queues, key);
  return queue && queue->incarnation() == Raw(id);
}

void DirectoryTable::AddReader(const std::string& node, ClientId client) {
  directories_.at(node).readers.insert(client);
}

void DirectoryTable::RemoveReader(ClientId client) {
  for (auto& [node, directory] : directories_) directory.readers.erase(client);
}

DirectoryTable::Update DirectoryTable::ApplyChanges(const std::string& node,
                                                    const v1::QueueChanges& changes) {
  Directory& directory = directories_.at(node);
  if (changes.reset()) directory.arriving.emplace();
  Directory::Queues& queues = directory.arriving ? *directory.arriving : directory.queues;
  for (const v1::QueueKey& key : changes.withdrawn()) {
    if (auto gone = queues.extract(FromProto(key))) NotifyQueueGone(node, gone.mapped());
  }
  for (const v1::Queue& queue : changes.published()) queues[FromProto(queue.key())] = queue;
  if (changes.more()) return Update::kIncomplete;

  directory.epoch = changes.epoch();
  if (!directory.arriving) return Update::kChanged;
  const Directory::Queues before =
      std::exchange(directory.queues, *std::exchange(directory.arriving, std::nullopt));
  directory.received = true;
  for (const auto& [key, queue] : before) {
    if (!directory.Contains(key, QueueId{queue.incarnation()})) NotifyQueueGone(node, queue);
  }
  return Update::kReplaced;
}

void DirectoryTable::NotifyQueueGone(const std::string& node, const v1::Queue& queue) {
  v1::Event event;
  event.mutable_queue_gone()->set_node(node);
  *event.mutable_queue_gone()->mutable_key() = queue.key();
  event.mutable_queue_gone()->set_incarnation(queue.incarnation());
  for (ClientId reader : at(node).readers) clients_.Notify(reader, event);
}

}  // namespace xrcm::daemon
