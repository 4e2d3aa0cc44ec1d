// One domain's Connect calls that wait for connections. One call can wait for many connections, and
// several calls can wait for the same connection. Nothing is stored: after a restart, clients call
// again. The Domain owns the table. Loop thread only.
#ifndef DAEMON_CORE_TABLES_CONNECT_CALL_TABLE_H_
#define DAEMON_CORE_TABLES_CONNECT_CALL_TABLE_H_

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "daemon/core/tables/connection_table.h"

namespace xrcm::daemon {

struct ConnectCall {
  struct Item {
    ConnectionSlot slot;
    uint64_t generation = 0;  // 0 if the item was invalid.
  };

  ClientId client{};
  std::vector<Item> items;
  v1::ConnectReply reply;  // One result for each item. Those of invalid items are filled in.
  bool answers_early = false;
  TimerId timeout{};
};

class ConnectCallTable {
 public:
  explicit ConnectCallTable(Environment& env) : env_(env) {}

  size_t size() const { return calls_.size(); }
  std::vector<CallId> CallsOf(ClientId client) const;
  size_t CountCallsOf(const std::function<bool(ClientId)>& chosen) const;

  // `awaited` are the slots whose attempts are unfinished. There is at least one.
  void Add(CallId id, ConnectCall call, const std::set<ConnectionSlot>& awaited);
  // Notes that the slot's attempt has succeeded or ended. Returns the calls that now wait for
  // nothing, which the caller removes and answers.
  std::vector<CallId> FinishAttempt(const ConnectionSlot& slot);
  // Cancels the call's timeout.
  ConnectCall Remove(CallId id);

 private:
  struct Entry {
    ConnectCall call;
    size_t unfinished = 0;
  };

  Environment& env_;
  std::map<CallId, Entry> calls_;
  std::map<ConnectionSlot, std::set<CallId>> by_slot_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_CONNECT_CALL_TABLE_H_
