// The connections that one domain's local endpoints have to other nodes, with their rows. This is
// the sending side; the receiving side is a QP in that node's ReceiveQpTable. The Domain owns the
// table. Loop thread only.
//
//   kRequested --accepted--> kResolvingPath --path found--> kEstablished, the only phase with a row
//     |    ^
//     v    |  the domain is opened there, or the link comes up again
//   kWaitingForDomain
#ifndef DAEMON_CORE_TABLES_CONNECTION_TABLE_H_
#define DAEMON_CORE_TABLES_CONNECTION_TABLE_H_

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/core/tables/client_table.h"

namespace xrcm::daemon {

// An endpoint has at most one connection to each node. A slot names that pair of endpoint and node.
// Successive attempts in one slot have rising generations.
struct ConnectionSlot {
  ClientId client{};
  std::string node;
  uint32_t endpoint = 0;

  friend auto operator<=>(const ConnectionSlot&, const ConnectionSlot&) = default;
  // For finding all the slots of one client in a map.
  friend auto operator<=>(const ConnectionSlot& slot, ClientId id) { return slot.client <=> id; }
};

struct Connection {
  enum Phase { kRequested, kWaitingForDomain, kResolvingPath, kEstablished };

  // Whether the other node has made its receive QP.
  bool accepted() const { return phase >= kResolvingPath; }
  bool established() const { return phase == kEstablished; }

  Phase phase = kRequested;
  uint64_t row = 0;
  uint64_t generation = 0;
  uint32_t send_qpn = 0;
  bool repair = false;  // It replaces a connection that failed.
  bool evictable = false;
  Time created{};
  TimerId timeout{};

  // Set once it is accepted.
  uint32_t receive_qpn = 0;
  uint32_t psn = 0;
  uint64_t remote_domain = 0;
  uint64_t remote_withdrawals = 0;
  // Set once it is established.
  std::shared_ptr<const v1::Path> path;
};

// The last attempt that ended in a slot. It is kept so that a late or repeated request cannot start
// that attempt again.
struct EndedConnection {
  uint64_t generation = 0;
  Error reason;
  Time when{};
};

class ConnectionTable {
 public:
  using Connections = std::map<ConnectionSlot, Connection, std::less<>>;
  // Since this daemon started.
  struct Totals {
    uint64_t established = 0, repairs = 0, failures = 0;
  };

  ConnectionTable(Environment& env, DomainId domain) : env_(env), domain_(domain) {}

  const Connections& all() const { return connections_; }
  const Connection& at(const ConnectionSlot& slot) const { return connections_.at(slot); }
  // Null unless the slot holds this generation.
  const Connection* FindAttempt(const ConnectionSlot& slot, uint64_t generation) const;
  // These return copies, so the caller may end connections while it goes through them.
  std::vector<ConnectionSlot> SlotsOf(ClientId client) const;
  std::vector<ConnectionSlot> SlotsTo(const std::string& node) const;
  size_t size() const { return connections_.size(); }
  const Totals& totals() const { return totals_; }
  const std::map<ConnectionSlot, EndedConnection>& EndedOf(ClientId client) const {
    return FindOrEmpty(ended_, client).by_slot;
  }

  // The slot must be empty. `timeout` is cancelled when the connection is established or removed.
  void Add(const ConnectionSlot& slot, const v1::ConnectionRequest& request, TimerId timeout);
  void MarkRequested(const ConnectionSlot& slot) { SetPhase(slot, Connection::kRequested); }
  void MarkWaitingForDomain(const ConnectionSlot& slot) {
    SetPhase(slot, Connection::kWaitingForDomain);
  }
  void MarkAccepted(const ConnectionSlot& slot, const v1::PeerConnected& answer);
  void MarkEstablished(const ConnectionSlot& slot, std::shared_ptr<const v1::Path> path);
  // Remove also calls RememberEnd, which records the slot's EndedConnection.
  void Remove(const ConnectionSlot& slot, const Error& reason);
  void RememberEnd(const ConnectionSlot& slot, uint64_t generation, const Error& reason);
  void ForgetEndsOf(ClientId client) { ended_.erase(client); }
  void CountFailure() { ++totals_.failures; }

  // Returns false for a row that is damaged or contradicts earlier ones.
  bool Restore(const Row& row, const ClientTable& clients);

 private:
  struct Ended {
    std::map<ConnectionSlot, EndedConnection> by_slot;
    std::deque<ConnectionSlot> oldest_first;
  };

  void SetPhase(const ConnectionSlot& slot, Connection::Phase phase);
  void Save(const ConnectionSlot& slot);

  Environment& env_;
  const DomainId domain_;
  Connections connections_;
  std::map<ClientId, Ended> ended_;
  Totals totals_;
};

// IdOf names an attempt in messages to the client, and KeyOf in messages to the other node.
v1::ConnectionId IdOf(const ConnectionSlot& slot, uint64_t generation);
v1::ConnectionKey KeyOf(const ConnectionSlot& slot, uint64_t generation);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_CONNECTION_TABLE_H_
