// The sending side of connections: a local endpoint asks, and another node's daemon answers.
#include "daemon/core/rules.h"
#include "proto/constants.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

// Requests can only overtake each other while they are in flight, so the latest few will do.
constexpr size_t kEndedConnectionsKept = 4096;

struct Found {
  Session session;
  ConnectionSlot slot;
  Connection& connection;
};

std::optional<Found> FindConnection(Node& node, const std::string& peer,
                                    const v1::ConnectionKey& key) {
  const ClientId id{key.client()};
  Domain* domain = node.DomainOf(id);
  if (!domain) return std::nullopt;
  Client& client = domain->clients.at(id);
  ConnectionSlot slot{peer, key.endpoint()};
  Connection* connection = Find(client.connections, slot);
  if (!connection || connection->generation != key.generation()) return std::nullopt;
  return Found{{*domain, id, client}, std::move(slot), *connection};
}

std::string Step(const Node& node, const std::string& peer) {
  return StrCat("connect ", node.settings.node, " -> ", peer);
}

Error TimedOut(const Node& node, const Domain& domain, const std::string& peer,
               const Connection& connection) {
  return {ETIMEDOUT,
          StrCat(Step(node, peer), " timed out after ", Describe(node.now - connection.created),
                 ": ", WhyPending(node, domain, peer, connection))};
}

Error Replaced() {
  return {ECANCELED, "this attempt was disconnected, or replaced by a later one"};
}

// The connection as it stands; an error unless it is established.
Result<const Connection*> Outcome(const Node& node, const Domain& domain, const ConnectCall& call,
                                  const v1::ConnectionId& id) {
  const Client& client = domain.clients.at(call.client);
  const ConnectionSlot slot{id.node(), id.endpoint()};
  const Connection* connection = Find(client.connections, slot);
  if (!connection || connection->generation != id.generation()) {
    const EndedConnection* ended = Find(client.ended, slot);
    return ended && ended->generation == id.generation() ? ended->reason : Replaced();
  }
  if (connection->phase == Connection::kEstablished) return connection;
  if (call.partial_answer) return Error{EINPROGRESS, "still connecting"};
  return TimedOut(node, domain, slot.node, *connection);
}

void Answer(Node& node, const Domain& domain, CallId id, ConnectCall call) {
  size_t words = 0;
  for (size_t i = 0; i < call.ids.size(); ++i) {
    v1::Connected& result = *call.reply.mutable_results(static_cast<int>(i));
    if (result.has_error()) continue;
    const Result<const Connection*> outcome = Outcome(node, domain, call, call.ids[i]);
    if (!outcome.ok()) {
      *result.mutable_error() = ToWireWithin(outcome.error(), words);
      continue;
    }
    const Connection& connection = **outcome;
    result.set_receive_qpn(connection.receive_qpn);
    result.set_psn(connection.psn);
    *result.mutable_path() = *connection.path;
    result.mutable_epoch()->set_domain_incarnation(connection.remote_domain);
    result.mutable_epoch()->set_withdrawals(connection.remote_withdrawals);
  }
  node.Reply(id, std::move(call.reply));
}

ConnectCall RemoveCall(Node& node, Domain& domain, CallId id) {
  ConnectCall call = std::move(domain.connect_calls.extract(id).mapped());
  node.Cancel(call.timeout);
  Client& client = domain.clients.at(call.client);
  for (const v1::ConnectionId& item : call.ids) {
    Connection* connection = Find(client.connections, ConnectionSlot{item.node(), item.endpoint()});
    if (connection) connection->waiters.erase(id);
  }
  return call;
}

void Wake(Node& node, Domain& domain, const std::set<CallId>& waiters) {
  for (CallId id : waiters) {
    if (--domain.connect_calls.at(id).unfinished > 0) continue;
    Answer(node, domain, id, RemoveCall(node, domain, id));
  }
}

void RememberEnd(const Node& node, Client& client, const ConnectionSlot& slot, uint64_t generation,
                 const Error& reason) {
  const auto [ended, added] = client.ended.try_emplace(slot);
  if (generation > ended->second.generation) ended->second = {generation, reason, node.now};
  if (!added) return;
  client.ended_order.push_back(slot);
  if (client.ended_order.size() > kEndedConnectionsKept) {
    client.ended.erase(client.ended_order.front());
    client.ended_order.pop_front();
  }
}

// `slot` may be the connection's own key.
void End(Node& node, const Session& session, const ConnectionSlot& slot, const Error& reason) {
  const auto entry = session.client.connections.extract(slot);
  const Connection& connection = entry.mapped();
  --session.domain.connection_count;
  node.Cancel(connection.timeout);
  if (connection.phase == Connection::kEstablished) {
    EraseRow(node, session.domain.id, RowKind::kConnection, connection.row);
  }
  v1::PeerRequest message;
  *message.mutable_disconnect() = KeyOf(session.id, slot, connection);
  Send(node, slot.node, std::move(message));
  RememberEnd(node, session.client, slot, connection.generation, reason);
  Wake(node, session.domain, connection.waiters);
}

void CountFailure(Node& node, Domain& domain, const Error& error) {
  ++domain.totals.failures;
  node.Emit(effect::Count{effect::Count::kConnectFailed, error.code});
  node.Log(Severity::kWarning, "connect", StrCat(Describe(domain.key), ": ", error.message));
}

void FailAttempt(Node& node, const Found& found, const Error& error) {
  CountFailure(node, found.session.domain, error);
  End(node, found.session, found.slot, error);
}

void Establish(Node& node, const Found& found, std::shared_ptr<const v1::Path> path) {
  Connection& connection = found.connection;
  Domain& domain = found.session.domain;
  connection.phase = Connection::kEstablished;
  connection.path = std::move(path);
  connection.row = node.NewId();
  node.Cancel(connection.timeout);
  Save(node, found.session, found.slot, connection);
  ++domain.totals.connections;
  node.Emit(
      effect::Count{.what = effect::Count::kConnected, .latency = node.now - connection.created});
  if (connection.repair) {
    ++domain.totals.repairs;
    node.Emit(effect::Count{effect::Count::kRepair});
  }
  Wake(node, domain, std::exchange(connection.waiters, {}));
}

void ResolvePath(Node& node, const Found& found, const v1::PeerConnected& answer) {
  found.connection.phase = Connection::kResolvingPath;
  // A change of this node's address ends the connection, so no old path reaches the cache.
  node.Run(found.session.domain, job::ResolvePath{found.slot.node, answer.address()},
           [peer = found.slot.node, key = answer.key(),
            remote = answer.address().SerializeAsString()](Node& n, const JobResult& result) {
             auto still = FindConnection(n, peer, key);
             if (!still || still->connection.phase != Connection::kResolvingPath) return;
             if (!result.ok()) {
               return FailAttempt(
                   n, *still, {result.code(), StrCat(Step(n, peer), ": ", result.error().message)});
             }
             auto path = std::make_shared<const v1::Path>(std::get<v1::Path>(*result));
             still->session.domain.paths[peer] = {remote, path};
             Establish(n, *still, std::move(path));
           });
}

Status CheckRequest(const Node& node, const v1::ConnectionRequest& request) {
  if (!node.Knows(request.id().node())) return UnknownNode(request.id().node(), node.settings.node);
  if (request.id().generation() == 0) return Error{EINVAL, "a generation is at least 1"};
  if (request.send_qpn() > verbs::kMaxNumber) {
    return Error{EINVAL, StrCat("a QP number has 24 bits, unlike ", request.send_qpn())};
  }
  return {};
}

// Each connection costs a receive QP somewhere, so the QP quotas bound them too.
Status CheckRoomForConnection(Node& node, const Domain& domain) {
  const Limits& limits = node.settings.limits;
  const std::string& here = node.settings.node;
  if (!domain.port.active()) return PortDown(domain.port, here);
  if (domain.connection_count >= limits.qps_per_domain) {
    return OverLimit(Describe(domain.key), "connections", "qps_per_domain", limits.qps_per_domain,
                     here);
  }
  const uint32_t uid = domain.key.uid;
  if (SumForUser(node, uid, [](const Domain& d) { return d.connection_count; }) >=
      limits.qps_per_user) {
    return OverLimit(User(uid), "connections", "qps_per_user", limits.qps_per_user, here);
  }
  return {};
}

// Starts an attempt, unless the request repeats an earlier one or comes too late.
void Begin(Node& node, const Session& session, const v1::ConnectionRequest& request, Time give_up) {
  const ConnectionSlot slot{request.id().node(), request.id().endpoint()};
  const uint64_t generation = request.id().generation();
  const EndedConnection* ended = Find(session.client.ended, slot);
  if (ended && ended->generation >= generation) return;
  if (const Connection* current = Find(session.client.connections, slot)) {
    if (current->generation >= generation) return;
    End(node, session, slot, Replaced());
  }

  Domain& domain = session.domain;
  if (const Status room = CheckRoomForConnection(node, domain); !room.ok()) {
    CountFailure(node, domain, room.error());
    return RememberEnd(node, session.client, slot, generation, room.error());
  }

  Connection& connection = session.client.connections[slot] = {.generation = generation,
                                                               .send_qpn = request.send_qpn(),
                                                               .repair = request.repair(),
                                                               .created = node.now};
  ++domain.connection_count;
  connection.timeout =
      node.At(give_up, [peer = slot.node, key = KeyOf(session.id, slot, connection)](Node& n) {
        const Found late = FindConnection(n, peer, key).value();
        FailAttempt(n, late, TimedOut(n, late.session.domain, peer, late.connection));
      });
  // The directory's watch tells when an absent domain appears.
  DirectoryOf(node, domain, slot.node);
  AskPeer(node, session, slot, connection);
}

}  // namespace

v1::ConnectionId IdOf(const ConnectionSlot& slot, const Connection& connection) {
  v1::ConnectionId id;
  id.set_endpoint(slot.endpoint);
  id.set_node(slot.node);
  id.set_generation(connection.generation);
  return id;
}

v1::ConnectionKey KeyOf(ClientId client, const ConnectionSlot& slot, const Connection& connection) {
  v1::ConnectionKey key;
  key.set_client(Raw(client));
  key.set_endpoint(slot.endpoint);
  key.set_generation(connection.generation);
  return key;
}

void ForEachConnectionTo(
    Domain& domain, const std::string& peer,
    const std::function<void(const Session&, const ConnectionSlot&, Connection&)>& visit) {
  for (auto& [id, client] : domain.clients) {
    for (auto at = client.connections.lower_bound({peer, 0});
         at != client.connections.end() && at->first.node == peer;) {
      auto& [slot, connection] = *at++;
      visit({domain, id, client}, slot, connection);
    }
  }
}

void AskPeer(Node& node, const Session& session, const ConnectionSlot& slot,
             Connection& connection) {
  connection.phase = Connection::kAsking;
  v1::PeerRequest message;
  v1::PeerConnect& request = *message.mutable_connect();
  *request.mutable_key() = KeyOf(session.id, slot, connection);
  *request.mutable_domain() = ToWire(session.domain.key);
  request.set_send_qpn(connection.send_qpn);
  *request.mutable_address() = session.domain.port.address();
  Send(node, slot.node, std::move(message));
}

void LoseConnection(Node& node, const Session& session, const ConnectionSlot& slot,
                    const Error& reason) {
  const Connection& connection = session.client.connections.at(slot);
  if (connection.phase == Connection::kEstablished) {
    v1::Event event;
    *event.mutable_connection_lost()->mutable_id() = IdOf(slot, connection);
    *event.mutable_connection_lost()->mutable_reason() = ToWire(reason);
    Notify(node, session.client, std::move(event));
  }
  End(node, session, slot, reason);
}

void EndConnections(Node& node, const Session& session) {
  Domain& domain = session.domain;
  for (auto at = domain.connect_calls.begin(); at != domain.connect_calls.end();) {
    const auto& [id, call] = *at++;
    if (call.client != session.id) continue;
    node.Fail(id, ClientEnded());
    RemoveCall(node, domain, id);
  }
  const auto& connections = session.client.connections;
  while (!connections.empty()) End(node, session, connections.begin()->first, {});
}

void PeerAnswered(Node& node, const std::string& peer, const v1::PeerConnected& answer) {
  auto found = FindConnection(node, peer, answer.key());
  if (!found || found->connection.phase >= Connection::kResolvingPath) return;
  Connection& connection = found->connection;
  if (answer.no_domain()) {
    connection.phase = Connection::kWaitingForDomain;
    return;
  }
  if (answer.has_error()) {
    const Error error = FromWire(answer.error());
    return FailAttempt(node, *found, {error.code, StrCat(Step(node, peer), ": ", error.message)});
  }
  connection.receive_qpn = answer.receive_qpn();
  connection.psn = answer.psn();
  connection.remote_domain = answer.epoch().domain_incarnation();
  connection.remote_withdrawals = answer.epoch().withdrawals();
  const Domain::KnownPath* known = Find(found->session.domain.paths, peer);
  if (known && known->remote == answer.address().SerializeAsString()) {
    return Establish(node, *found, known->path);
  }
  ResolvePath(node, *found, answer);
}

void PeerLostConnection(Node& node, const std::string& peer, const v1::PeerConnectionLost& lost) {
  if (auto found = FindConnection(node, peer, lost.key())) {
    LoseConnection(node, found->session, found->slot, FromWire(lost.reason()));
  }
}

void PeerAsksToRenew(Node& node, const std::string& peer, const v1::ConnectionKey& key) {
  if (auto found = FindConnection(node, peer, key)) {
    v1::Event event;
    *event.mutable_renew_connection() = IdOf(found->slot, found->connection);
    Notify(node, found->session.client, std::move(event));
  }
}

std::string WhyPending(const Node& node, const Domain& domain, const std::string& peer,
                       const Connection& connection) {
  if (connection.phase == Connection::kResolvingPath) {
    return StrCat("the route over the fabric is not resolved; try `xrcctl peer ping ", peer, "`");
  }
  if (connection.phase == Connection::kWaitingForDomain &&
      node.links.at(peer).out.phase == Outbound::kUp) {
    return StrCat("no process on ", peer, " has opened ", Describe(domain.key));
  }
  return WhySilent(node, peer);
}

void Handle(Node& node, const Call& call, const v1::ConnectRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  if (request.connections_size() > protocol::kMaxBatch) {
    return node.Fail(call.id, BatchTooLarge(request.connections_size()));
  }
  if (!node.HoldOrFail(call, request.connections_size())) return;
  const Deadlines deadlines = DeadlinesOf(node, call, request.patience());
  ConnectCall waiting{.client = session->id,
                      .partial_answer = deadlines.answer < deadlines.give_up};
  size_t words = 0;
  for (const v1::ConnectionRequest& item : request.connections()) {
    v1::Connected& result = *waiting.reply.add_results();
    const Status valid = CheckRequest(node, item);
    waiting.ids.push_back(valid.ok() ? item.id() : v1::ConnectionId());
    if (valid.ok()) {
      Begin(node, *session, item, deadlines.give_up);
    } else {
      *result.mutable_error() = ToWireWithin(valid.error(), words);
    }
  }
  // Only now, since one item may have replaced another.
  for (const v1::ConnectionId& id : waiting.ids) {
    Connection* connection =
        Find(session->client.connections, ConnectionSlot{id.node(), id.endpoint()});
    if (connection && connection->generation == id.generation() &&
        connection->phase != Connection::kEstablished) {
      waiting.unfinished += connection->waiters.insert(call.id).second;
    }
  }
  Domain& domain = session->domain;
  if (waiting.unfinished == 0) return Answer(node, domain, call.id, std::move(waiting));
  waiting.timeout = node.At(deadlines.answer, [domain_id = domain.id, id = call.id](Node& n) {
    Domain& late = n.domains.at(domain_id);
    Answer(n, late, id, RemoveCall(n, late, id));
  });
  domain.connect_calls[call.id] = std::move(waiting);
}

void Handle(Node& node, const Call& call, const v1::DisconnectRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  if (request.connections_size() > protocol::kMaxBatch) {
    return node.Fail(call.id, BatchTooLarge(request.connections_size()));
  }
  for (const v1::ConnectionId& id : request.connections()) {
    const ConnectionSlot slot{id.node(), id.endpoint()};
    const Connection* connection = Find(session->client.connections, slot);
    if (connection && connection->generation <= id.generation()) {
      End(node, *session, slot, Replaced());
    }
    if (node.Knows(slot.node))
      RememberEnd(node, session->client, slot, id.generation(), Replaced());
  }
  node.Reply(call.id, v1::DisconnectReply());
}

}  // namespace xrcm::daemon
