#include "daemon/core/tables/queue_table.h"

#include "daemon/core/proto_convert.h"
#include "daemon/core/records.pb.h"

namespace xrcm::daemon {

QueueId QueueTable::Reserve(ClientId client, uint32_t srqn) {
  const QueueId id{env_.NewId()};
  Queue queue{.client = client, .created = env_.now()};
  queue.entry.set_srqn(srqn);
  queue.entry.set_incarnation(Raw(id));
  Insert(id, std::move(queue));
  Save(id);
  return id;
}

void QueueTable::Publish(QueueId id, QueueKey key, const std::string& data) {
  v1::Queue& entry = queues_.at(id).entry;
  *entry.mutable_key() = ToProto(key);
  entry.set_data(data);
  by_key_[key] = id;
  ++total_;
  Save(id);
}

Queue QueueTable::Remove(QueueId id) {
  Queue queue = std::move(queues_.extract(id).mapped());
  by_srqn_.erase(queue.entry.srqn());
  if (queue.published()) by_key_.erase(FromProto(queue.entry.key()));
  EraseFromGroup(by_client_, queue.client, id);
  env_.EraseRow({domain_, RowKind::kQueue, Raw(id)});
  return queue;
}

bool QueueTable::Insert(QueueId id, Queue queue) {
  if (!by_srqn_.emplace(queue.entry.srqn(), id).second) return false;
  if (queue.published() && !by_key_.emplace(FromProto(queue.entry.key()), id).second) return false;
  by_client_[queue.client].insert(id);
  queues_[id] = std::move(queue);
  return true;
}

void QueueTable::Save(QueueId id) {
  const Queue& queue = at(id);
  records::Queue record;
  record.set_client(Raw(queue.client));
  *record.mutable_queue() = queue.entry;
  record.set_created(queue.created.count());
  env_.PutRow({domain_, RowKind::kQueue, Raw(id)}, record);
}

bool QueueTable::Restore(const Row& row, const ClientTable& clients) {
  records::Queue record;
  if (!record.ParseFromString(row.body)) return false;
  const ClientId client{record.client()};
  if (!clients.all().contains(client) || record.queue().incarnation() != row.key.id) return false;
  ++total_;
  return Insert(QueueId{row.key.id}, {client, record.queue(), Time(record.created())});
}

}  // namespace xrcm::daemon
