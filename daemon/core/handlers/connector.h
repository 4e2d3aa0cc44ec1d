// The sending side of connections: for each local endpoint that asks, it gets a receive QP from the
// other node's Acceptor, and a path to that node. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_CONNECTOR_H_
#define DAEMON_CORE_HANDLERS_CONNECTOR_H_

#include <optional>
#include <string>

#include "daemon/core/handlers/qp_shortages.h"
#include "daemon/core/handlers/queue_subscriber.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class Connector {
 public:
  Connector(Environment& env, DomainTable& domains, PeerLinks& links, QpShortages& shortages,
            QueueSubscriber& subscriber)
      : env_(env),
        domains_(domains),
        links_(links),
        shortages_(shortages),
        subscriber_(subscriber) {}

  void Handle(const ClientCall& call, const v1::ConnectRequest& request);
  void Handle(const ClientCall& call, const v1::DisconnectRequest& request);

  void OnPeerAnswer(const std::string& peer, const v1::PeerConnected& answer);
  void OnPeerLostConnection(const std::string& peer, const v1::PeerConnectionLost& lost);
  void OnPeerAsksToRenew(const std::string& peer, const v1::ConnectionKey& key);
  void OnPeerAsksToEvict(const std::string& peer, const v1::PeerIdleConnection& request);

  // Sends the peer the list of this node's connections to it. That list must come first on a new
  // stream. The peer releases the receive QP of each connection that is not listed.
  void SendSnapshot(const std::string& peer);
  // These two repeat connect requests. RetryUnaccepted, for a new stream, repeats all that the peer
  // has not accepted. RetryWaitingForDomain repeats those that came before the peer had opened the
  // domain.
  void RetryUnaccepted(Domain& domain, const std::string& peer);
  void RetryWaitingForDomain(Domain& domain, const std::string& peer);

  // Ends the connection, and tells its client if it was established.
  void LoseConnection(Domain& domain, const ConnectionSlot& slot, const Error& reason);
  // Fails the client's waiting calls, and ends its connections.
  void ForgetClient(Domain& domain, ClientId client);
  // Tells a user why a connection is not established yet.
  std::string ExplainPending(const Domain& domain, const ConnectionSlot& slot) const;

 private:
  struct Attempt {
    Domain& domain;
    ConnectionSlot slot;
    const Connection& connection;
  };

  // Empty if that attempt has ended or been replaced.
  std::optional<Attempt> FindAttempt(const std::string& peer, const v1::ConnectionKey& key);
  void PassOnKept(const ClientCall& call, const v1::IdleConnection& kept);
  Status CheckRequest(const v1::ConnectionRequest& request) const;
  Status CheckRoomForConnection(const Domain& domain) const;
  void StartAttempt(Domain& domain, const ConnectionSlot& slot,
                    const v1::ConnectionRequest& request, Time give_up);
  void RequestReceiveQp(Domain& domain, const ConnectionSlot& slot);
  void OnPathResolved(const std::string& peer, const v1::ConnectionKey& key,
                      const JobResult<job::ResolvePath>& path);
  void FailAttempt(const Attempt& attempt, const Error& error);
  void CountFailure(Domain& domain, const Error& error);
  void EndConnection(Domain& domain, const ConnectionSlot& slot, const Error& reason);
  void AnswerFinishedCalls(Domain& domain, const ConnectionSlot& slot);
  void AnswerConnect(const Domain& domain, CallId id, ConnectCall call);
  Result<const Connection*> OutcomeOf(const Domain& domain, const ConnectCall::Item& item,
                                      bool answers_early) const;
  std::string DescribeConnect(const std::string& peer) const;
  Error ConnectFailed(const std::string& peer, const Error& cause) const;
  Error ConnectTimedOut(const Domain& domain, const ConnectionSlot& slot) const;

  Environment& env_;
  DomainTable& domains_;
  PeerLinks& links_;
  QpShortages& shortages_;
  QueueSubscriber& subscriber_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_CONNECTOR_H_
