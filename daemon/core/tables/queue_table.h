// One domain's queues on this node, with their rows. A queue is a client's XRC SRQ. The client
// first reserves the SRQ's number, and then publishes it under a key by which senders find it. The
// Domain owns the table. Loop thread only.
#ifndef DAEMON_CORE_TABLES_QUEUE_TABLE_H_
#define DAEMON_CORE_TABLES_QUEUE_TABLE_H_

#include <map>
#include <set>
#include <string>

#include "daemon/core/tables/client_table.h"

namespace xrcm::daemon {

struct Queue {
  bool published() const { return entry.has_key(); }

  ClientId client{};
  v1::Queue entry;
  Time created{};
};

class QueueTable {
 public:
  QueueTable(Environment& env, DomainId domain) : env_(env), domain_(domain) {}

  const Queue& at(QueueId id) const { return queues_.at(id); }
  const std::map<uint32_t, QueueId>& by_srqn() const { return by_srqn_; }
  const std::map<QueueKey, QueueId>& by_key() const { return by_key_; }  // The published ones.
  const std::set<QueueId>& OwnedBy(ClientId client) const {
    return FindOrEmpty(by_client_, client);
  }
  size_t size() const { return queues_.size(); }
  // How many queues have been published in the domain since this daemon started.
  uint64_t total() const { return total_; }

  // No other queue may have `srqn`, or `key`.
  QueueId Reserve(ClientId client, uint32_t srqn);
  void Publish(QueueId id, QueueKey key, const std::string& data);
  Queue Remove(QueueId id);

  // Returns false for a row that is damaged or contradicts earlier ones.
  bool Restore(const Row& row, const ClientTable& clients);

 private:
  // Returns false if the queue's number or key is taken.
  bool Insert(QueueId id, Queue queue);
  void Save(QueueId id);

  Environment& env_;
  const DomainId domain_;
  std::map<QueueId, Queue> queues_;
  std::map<uint32_t, QueueId> by_srqn_;
  std::map<QueueKey, QueueId> by_key_;
  std::map<ClientId, std::set<QueueId>> by_client_;
  uint64_t total_ = 0;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_QUEUE_TABLE_H_
