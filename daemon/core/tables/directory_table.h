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

#include "daemon/core/tables/client_table.h"

namespace xrcm::daemon {

struct Directory {
  using Queues = std::map<QueueKey, v1::Queue>;

  bool Contains(QueueKey key, QueueId id) const;
  // Whether the domain is open on that node.
  bool domain_exists() const { return epoch.domain_incarnation() != 0; }

  bool received = false;  // False until the first whole copy has come.
  v1::Epoch epoch;
  Queues queues;
  std::optional<Queues> arriving;  // The first parts of a new whole copy.
  std::set<ClientId> readers;      // The clients to tell when one of the queues goes.
};

class DirectoryTable {
 public:
  enum class Update { kIncomplete, kChanged, kReplaced };

  explicit DirectoryTable(ClientTable& clients) : clients_(clients) {}

  // By node.
  const std::map<std::string, Directory>& all() const { return directories_; }
  const Directory& at(const std::string& node) const { return directories_.at(node); }
  bool Contains(const std::string& node) const { return directories_.contains(node); }

  // Returns false if the node has a directory already.
  bool Add(const std::string& node) { return directories_.try_emplace(node).second; }
  void AddReader(const std::string& node, ClientId client);
  void RemoveReader(ClientId client);
  // Also notifies the directory's readers about each queue that has gone.
  Update ApplyChanges(const std::string& node, const v1::QueueChanges& changes);

 private:
  void NotifyQueueGone(const std::string& node, const v1::Queue& queue);

  ClientTable& clients_;
  std::map<std::string, Directory> directories_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_DIRECTORY_TABLE_H_
