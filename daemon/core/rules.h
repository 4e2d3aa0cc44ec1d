// What the core's files need of each other, under the name of the file that defines it.
#ifndef DAEMON_CORE_RULES_H_
#define DAEMON_CORE_RULES_H_

#include <functional>

#include "daemon/core/events.h"
#include "daemon/core/node.h"
#include "daemon/core/words.h"

namespace xrcm::daemon {

// clients.cc

// The client behind a call.
struct Session {
  Domain& domain;
  ClientId id;
  Client& client;
};
// Fails the call unless the client is the caller's own.
std::optional<Session> Enter(Node& node, const Call& call, uint64_t client_id);
void Notify(Node& node, const Client& client, v1::Event event);
std::optional<uint64_t> EarlierAnswer(const Client& client, uint64_t request_id);
void RememberAnswer(Node& node, const Session& session, uint64_t request_id, uint64_t value);
Error ClientEnded();
// Ends the clients' streams with `reason`; `done` runs when the device is clean.
void EndDomain(Node& node, Domain& domain, const std::string& reason,
               std::function<void(Node&)> done);
// The sum of `count` over a user's domains.
size_t SumForUser(Node& node, uint32_t uid, size_t (*count)(const Domain&));

// receive_qps.cc

// Adds a QP that the device has yet to make, within the quotas.
Result<QpId> AddQp(Node& node, Domain& domain);
// Takes the device's answer to CreateQp. Gives the QP if it now lives, and else why not.
Result<Qp*> FinishCreating(Node& node, QpRef ref, const JobResult& result);
void TellRegistered(Node& node, Domain& domain, const Qp& qp, ibv_event_type type);
void PollAdoptedQps(Node& node, DomainId id);

// releases.cc

// Call after dropping a registration. `done` runs once the QP is gone, or at once if it stays.
void RegistrationDropped(Node& node, Domain& domain, QpId id, std::function<void(Node&)> done = {});
// Has the device stop and free a released QP, however many tries that takes.
void DestroyReleased(Node& node, QpRef ref);
// Answers an UnregisterReceiveQp call, once the QP is gone if it has been released.
void AnswerUnregister(Node& node, Domain& domain, QpId id, const Call& call);
// Forgets a QP that can no longer receive, which may end the quarantine of some SRQ numbers.
void RemoveQp(Node& node, Domain& domain, QpId id);

// queues.cc

void Withdraw(Node& node, Domain& domain, QueueId id);
void ReleaseQuarantine(Node& node, Domain& domain);
// Sends the key's whole table, which is empty if there is no such domain.
void SendTable(Node& node, const std::string& peer, uint64_t watch, const DomainKey& key);
void SendTableToWatchers(Node& node, const DomainKey& key);

// directory.cc

// Starts watching that node's table if need be.
Directory& DirectoryOf(Node& node, Domain& domain, const std::string& peer);
void SendWatch(Node& node, const Domain& domain, const std::string& peer);
void SendUnwatches(Node& node, const Domain& domain);
void ApplyChanges(Node& node, const std::string& peer, const v1::QueueChanges& changes);

// lookups.cc

// When a waiting batch is answered, and when its unfinished items fail.
struct Deadlines {
  Time answer;
  Time give_up;
};
Deadlines DeadlinesOf(const Node& node, const Call& call, const v1::Patience& patience);
void RecheckLookups(Node& node, Domain& domain, const std::string& peer);
void CancelLookups(Node& node, Domain& domain, ClientId client);
// Why a queue cannot be resolved yet.
std::string WhyUnresolved(const Node& node, const Domain& domain, const std::string& peer,
                          QueueKey key);

// connections.cc: the sending side

v1::ConnectionId IdOf(const ConnectionSlot& slot, const Connection& connection);
v1::ConnectionKey KeyOf(ClientId client, const ConnectionSlot& slot, const Connection& connection);
// `visit` may end the connection that it is given.
void ForEachConnectionTo(
    Domain& domain, const std::string& peer,
    const std::function<void(const Session&, const ConnectionSlot&, Connection&)>& visit);
void AskPeer(Node& node, const Session& session, const ConnectionSlot& slot,
             Connection& connection);
// Ends it and tells its client.
void LoseConnection(Node& node, const Session& session, const ConnectionSlot& slot,
                    const Error& reason);
void EndConnections(Node& node, const Session& session);
void PeerAnswered(Node& node, const std::string& peer, const v1::PeerConnected& answer);
void PeerLostConnection(Node& node, const std::string& peer, const v1::PeerConnectionLost& lost);
void PeerAsksToRenew(Node& node, const std::string& peer, const v1::ConnectionKey& key);
std::string WhyPending(const Node& node, const Domain& domain, const std::string& peer,
                       const Connection& connection);

// senders.cc: the receiving side

void ServeConnect(Node& node, const std::string& peer, const v1::PeerConnect& request);
void ServeDisconnect(Node& node, const std::string& peer, const v1::ConnectionKey& key);
void Reconcile(Node& node, const std::string& peer, const v1::Snapshot& snapshot);
void DropSender(Node& node, QpRef ref);
// These two only tell the sender's daemon. The registration stays until it disconnects.
void AskToRenew(Node& node, Sender& sender);
void DeclareLost(Node& node, Sender& sender, int code);

// links.cc

// Dials if need be. A request is dropped while the link is not up: a new stream starts with all
// that is still wanted.
void Send(Node& node, const std::string& peer, v1::PeerRequest message);
void Send(Node& node, const std::string& peer, v1::PeerReply message);
void WantLink(Node& node, const std::string& peer);
// The number that `Outbound::synced` reaches once the peer has sent all its changes up to now.
uint64_t Sync(Node& node, const std::string& peer);
void CloseStreams(Node& node, const std::string& peer, const std::string& why);
// Why the peer has not answered.
std::string WhySilent(const Node& node, const std::string& peer);

// ping.cc

void ContinuePings(Node& node, const std::string& peer);
void ServeProbe(Node& node, const std::string& peer, const v1::ProbeRequest& request);
void ProbeAnswered(Node& node, const std::string& peer, const v1::ProbeReply& reply);

// persist.cc

void Save(Node& node);
void Save(Node& node, const Domain& domain);
void Save(Node& node, const Session& session);
void Save(Node& node, const Domain& domain, const Queue& queue);
void Save(Node& node, const Domain& domain, QpId id, const Qp& qp);
void Save(Node& node, const Session& session, const ConnectionSlot& slot,
          const Connection& connection);
void SaveQuarantine(Node& node, const Domain& domain, uint64_t withdrawal, uint32_t srqn);
void SaveRelease(Node& node, const Domain& domain, QpId id, const Qp& qp);
void EraseRow(Node& node, DomainId domain, RowKind kind, uint64_t id);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_RULES_H_
