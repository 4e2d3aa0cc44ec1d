// One domain's receive QPs and their registrations, with their rows. A registration is a claim on a
// QP, held by a local client or by the remote sender that the QP serves. The Domain owns the table.
// Loop thread only.
//
//   kCreating --created--> kLive --last registration dropped--> kReleased --stopped--> removed
//   no row                 a Qp row                             a Release row
//
// A large MPI job has 64,000 receive QPs on a node, so the indexes by QP number and by sender are
// B-trees, which take less memory.
#ifndef DAEMON_CORE_TABLES_RECEIVE_QP_TABLE_H_
#define DAEMON_CORE_TABLES_RECEIVE_QP_TABLE_H_

#include <infiniband/verbs.h>

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/core/tables/client_table.h"
#include "daemon/core/tables/quarantine.h"

namespace xrcm::daemon {

// An endpoint on another node.
struct RemoteEndpoint {
  ClientId client{};
  uint32_t endpoint = 0;
  friend auto operator<=>(const RemoteEndpoint&, const RemoteEndpoint&) = default;
};

// The sending end of the connection that a receive QP serves.
struct RemoteSender {
  std::string node;
  RemoteEndpoint endpoint;
  uint64_t generation = 0;
  uint32_t psn = 0;
  JobLabel label;
  bool evictable = false;
  // What the sender's daemon has been told. It is told again if it opens a new stream.
  bool asked_to_renew = false;
  int lost_because = 0;  // An errno, or 0 while the connection is usable.
};

v1::ConnectionKey KeyOf(const RemoteSender& sender);

struct ReceiveQp {
  enum Phase { kCreating, kLive, kReleased };

  bool live() const { return phase == kLive; }
  bool registered() const { return sender || !clients.empty(); }

  Phase phase = kCreating;
  uint32_t qpn = 0;
  uint32_t peer_qpn = 0;
  ibv_qp_state state = IBV_QPS_RESET;
  bool adopted = false;      // An earlier daemon created it.
  uint64_t withdrawals = 0;  // The domain's count of withdrawn queues when the QP was requested.
  Time created{};
  absl::btree_set<ClientId> clients;
  std::optional<RemoteSender> sender;
};

struct QpRef {
  DomainId domain{};
  QpId qp{};
  friend auto operator<=>(const QpRef&, const QpRef&) = default;
};

// Finds the receive QP that serves a remote endpoint, across all domains. Only the ReceiveQpTables
// change it, and any change invalidates what From returned.
class SenderIndex {
 public:
  using QpByEndpoint = absl::btree_map<RemoteEndpoint, QpRef>;

  const QpByEndpoint& From(const std::string& node) const { return FindOrEmpty(by_node_, node); }
  const std::map<std::string, QpByEndpoint>& by_node() const { return by_node_; }

 private:
  friend class ReceiveQpTable;

  std::map<std::string, QpByEndpoint> by_node_;
};

class ReceiveQpTable {
 public:
  ReceiveQpTable(Environment& env, DomainId domain, SenderIndex& senders, Quarantine& quarantine)
      : env_(env), domain_(domain), senders_(senders), quarantine_(quarantine) {}
  ReceiveQpTable(const ReceiveQpTable&) = delete;
  ReceiveQpTable& operator=(const ReceiveQpTable&) = delete;
  ~ReceiveQpTable();

  // In every phase, oldest first.
  const std::map<QpId, ReceiveQp>& all() const { return qps_; }
  const ReceiveQp& at(QpId id) const { return qps_.at(id); }
  std::optional<QpId> FindLive(uint32_t qpn) const;
  const std::set<QpId>& RegisteredBy(ClientId client) const {
    return FindOrEmpty(by_client_, client);
  }
  size_t live_count() const { return live_by_number_.size(); }
  size_t adopted_count() const { return adopted_count_; }
  // How many receive QPs the domain has had since this daemon started.
  uint64_t total() const { return total_; }

  // These add a QP that the device has yet to create, with its first registration.
  QpId AddForClient(uint64_t withdrawals, ClientId client);
  QpId AddForSender(uint64_t withdrawals, RemoteSender sender, uint32_t send_qpn);
  void Register(QpId id, ClientId client);

  // After each of these three, a QP that is on the device and has no registration is kReleased.
  void MarkCreated(QpId id, uint32_t qpn);
  void Unregister(QpId id, ClientId client);
  void UnregisterSender(QpId id);

  // Records a live QP's attributes after the device has changed them.
  void SetAttributes(QpId id, ibv_qp_state state, uint32_t peer_qpn);
  // These two return false if the sender was already so marked.
  bool MarkSenderAskedToRenew(QpId id);
  bool MarkSenderLost(QpId id, int code);

  // Call it only for a QP that can no longer receive, whatever its phase. It frees the SRQ numbers
  // that only this QP kept in quarantine.
  void Remove(QpId id);

  // These two return false for a row that is damaged or contradicts earlier ones.
  bool RestoreLive(const Row& row, const ClientTable& clients, const std::string& domain_name);
  bool RestoreReleased(const Row& row);
  // Frees the SRQ numbers that no remaining QP can reach. Remove does this itself, so call it only
  // after restoring the rows.
  void TrimQuarantine();

 private:
  QpId Add(ReceiveQp qp);
  // Returns false if the QP's number or its sender is taken.
  bool Insert(QpId id, ReceiveQp qp);
  void UnindexSender(const ReceiveQp& qp);
  void UpdatePhaseAndRow(QpId id, bool just_created = false);
  void Save(QpId id);

  Environment& env_;
  const DomainId domain_;
  SenderIndex& senders_;
  Quarantine& quarantine_;
  std::map<QpId, ReceiveQp> qps_;
  absl::btree_map<uint32_t, QpId> live_by_number_;
  std::map<ClientId, std::set<QpId>> by_client_;
  uint64_t last_id_ = 0;
  size_t adopted_count_ = 0;
  uint64_t total_ = 0;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_RECEIVE_QP_TABLE_H_
