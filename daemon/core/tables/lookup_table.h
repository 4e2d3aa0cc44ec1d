// One domain's lookups: the Resolve and CheckQueue calls that wait for a directory to change.
// Nothing is stored: after a restart, clients call again. The Domain owns the table. Loop thread
// only.
#ifndef DAEMON_CORE_TABLES_LOOKUP_TABLE_H_
#define DAEMON_CORE_TABLES_LOOKUP_TABLE_H_

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "daemon/core/tables/directory_table.h"

namespace xrcm::daemon {

struct Lookup {
  enum Kind {
    kWaitFor,    // A Resolve that waits until its queues are published.
    kMustExist,  // A Resolve that waits only until the directories are up to date.
    kCheck,      // A CheckQueue, which asks whether one queue has gone.
  };
  // What the lookup still needs from one node.
  struct Part {
    std::vector<QueueKey> missing;
    // If not 0: once the node has answered this sync, its directory is up to date.
    uint64_t sync = 0;
  };

  // Drops the keys that the node's directory now has, and returns whether the wait for that node is
  // over. `synced` is the last sync that the node has answered (see PeerLinks::RequestSync).
  bool Advance(const std::string& node, const Directory& directory, uint64_t synced);

  Kind kind = kWaitFor;
  bool lists_neighbours = false;
  ClientId client{};
  Time created{};
  std::vector<std::string> nodes;
  std::vector<std::pair<uint32_t, QueueKey>> items;  // Each with an index into `nodes`.
  std::map<std::string, Part> unfinished;            // By node.
  QueueId checked{};                                 // For kCheck.
  bool answers_early = false;
  TimerId timeout{};
};

class LookupTable {
 public:
  explicit LookupTable(Environment& env) : env_(env) {}

  const std::map<CallId, Lookup>& all() const { return lookups_; }
  size_t size() const { return lookups_.size(); }
  std::vector<CallId> CallsOf(ClientId client) const;
  // For operators: since when clients have been waiting for this node, over repeated calls.
  Time AwaitedSince(const std::string& node) const { return by_node_.at(node).since; }

  void Add(CallId call, Lookup lookup);
  void SetSync(CallId call, const std::string& node, uint64_t sync);
  // Advances each lookup that waits for the node. Returns those that now wait for nothing, which
  // the caller removes and answers.
  std::vector<CallId> AdvanceAll(const std::string& node, const Directory& directory,
                                 uint64_t synced);
  // Cancels the lookup's timeout.
  Lookup Remove(CallId call);

 private:
  struct Waiters {
    std::set<CallId> calls;
    Time since{};
    Time last_given_up{};
  };

  Environment& env_;
  std::map<CallId, Lookup> lookups_;
  std::map<std::string, Waiters> by_node_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_LOOKUP_TABLE_H_
