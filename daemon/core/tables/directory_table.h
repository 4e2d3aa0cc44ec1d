// One domain's directories. A directory is this node's copy of the queues that one node has
// published in the domain. It is kept through a network partition. An outdated copy is safe,
// because its epoch tells a sender over which connections it may use the SRQ numbers (see `Epoch`
// in types.proto). Nothing is stored. The Domain owns the table. Loop thread only.
#ifndef DAEMON_CORE_TABLES_DIRECTORY_TABLE_H_
#define DAEMON_CORE_TABLES_DIRECTORY_TABLE_H_

#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/tables/gone_queues.h"

namespace xrcm::daemon {

struct Directory {
  struct Entry {
    v1::Queue queue;
    GoneQueues::Readers readers;
  };
  using Queues = std::map<QueueKey, Entry>;

  bool Contains(QueueKey key, QueueId id) const;
  // Whether the domain is open on that node.
  bool domain_exists() const { return epoch.domain_incarnation() != 0; }

  bool received = false;  // False until the first whole copy has come.
  v1::Epoch epoch;
  Queues queues;
  std::optional<Queues> arriving;  // The first parts of a new whole copy.
  // These hear of the end of every queue: the clients that have looked here without batching gone
  // queues, and those that a restart found connected to the node.
  std::set<ClientId> readers_of_all;
};

class DirectoryTable {
 public:
  enum class Update { kIncomplete, kChanged, kReplaced };

  DirectoryTable(Environment& env, ClientTable& clients) : clients_(clients), gone_(env, clients) {}

  // By node.
  const std::map<std::string, Directory>& all() const { return directories_; }
  const Directory& at(const std::string& node) const { return directories_.at(node); }
  bool Contains(const std::string& node) const { return directories_.contains(node); }

  // Returns false if the node has a directory already.
  bool Add(const std::string& node) { return directories_.try_emplace(node).second; }
  void AddReader(const std::string& node, ClientId client);
  // Null if the node has no directory, or that lacks the key. Otherwise the client will hear of the
  // queue's end.
  const v1::Queue* ReadQueue(const std::string& node, QueueKey key, ClientId client);
  void RemoveReader(ClientId client);
  // Also notifies the directory's readers about each queue that has gone.
  Update ApplyChanges(const std::string& node, const v1::QueueChanges& changes);

 private:
  void NotifyQueueGone(const std::string& node, Directory::Entry& entry);

  ClientTable& clients_;
  GoneQueues gone_;
  std::map<std::string, Directory> directories_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_DIRECTORY_TABLE_H_
