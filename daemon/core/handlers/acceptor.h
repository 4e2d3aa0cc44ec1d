// The receiving side of connections: it gives other nodes' endpoints their receive QPs. Node owns
// it. Loop thread only.
//
// A remote sender keeps its QP until its daemon disconnects it, the domain ends, an operator evicts
// its node, or a snapshot lacks it. A snapshot is the first thing that a peer sends on each stream:
// the list of its connections to this node. Silence from a peer never releases a QP.
#ifndef DAEMON_CORE_HANDLERS_ACCEPTOR_H_
#define DAEMON_CORE_HANDLERS_ACCEPTOR_H_

#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/handlers/qp_lifecycle.h"
#include "daemon/core/peer_links.h"

namespace xrcm::daemon {

class Acceptor {
 public:
  Acceptor(Environment& env, DomainTable& domains, PeerLinks& links, SpareQps& spares,
           QpShortages& shortages, QpLifecycle& lifecycle)
      : env_(env),
        domains_(domains),
        links_(links),
        spares_(spares),
        shortages_(shortages),
        lifecycle_(lifecycle) {}

  // Whether the whole snapshot has arrived on the peer's current stream.
  bool HasSnapshot(const std::string& peer) const { return FindOrEmpty(snapshots_, peer).complete; }
  void OnSnapshot(const std::string& peer, const v1::Snapshot& snapshot);
  void ForgetSnapshot(const std::string& peer) { snapshots_.erase(peer); }
  void OnConnect(const std::string& peer, const v1::PeerConnect& request);
  void OnDisconnect(const std::string& peer, const v1::ConnectionKey& key);
  void OnConnectionKept(const std::string& peer, const v1::PeerIdleConnection& kept);

  // These tell a sender's daemon to reconnect (renewal), or that its connection is lost. Each is
  // reported once for a QP. They release nothing: a QP stays until the sender's daemon disconnects
  // it.
  void RequestRenewal(Domain& domain, QpId id);
  void ReportLost(Domain& domain, QpId id, int code);
  void ReportAllLost(Domain& domain, int code);

  // Releases all the QPs that serve the peer, and returns how many there were.
  size_t EvictSenders(const std::string& peer);

 private:
  struct SnapshotProgress {
    bool complete = false;
    std::set<RemoteEndpoint> confirmed;  // Listed in the snapshot's messages so far.
  };

  std::optional<QpRef> FindServingQp(const std::string& peer, const v1::ConnectionKey& key) const;
  bool ConfirmConnection(const std::string& peer, const v1::ConnectionKey& key);
  bool MayReportOn(const RemoteSender& sender) const;
  void CreateQp(QpRef ref, job::CreateQp work);
  // While the device is out of QPs.
  void CreateQpInTurn(QpRef ref, job::CreateQp work, std::optional<Error> refusal);
  void OnQpCreated(QpRef ref, const Result<uint32_t>& created);
  void UnregisterSender(QpRef ref) { lifecycle_.UnregisterSender(domains_.at(ref.domain), ref.qp); }
  void SendAccepted(const Domain& domain, const ReceiveQp& qp);
  void SendRefused(const Domain& domain, const std::string& peer, const v1::ConnectionKey& key,
                   const Error& error);
  void SendLost(const std::string& peer, const v1::ConnectionKey& key, int code);
  void SendRenew(const RemoteSender& sender);

  Environment& env_;
  DomainTable& domains_;
  PeerLinks& links_;
  SpareQps& spares_;
  QpShortages& shortages_;
  QpLifecycle& lifecycle_;
  std::map<std::string, SnapshotProgress> snapshots_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_ACCEPTOR_H_
