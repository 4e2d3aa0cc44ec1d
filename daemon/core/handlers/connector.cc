#include "daemon/core/handlers/connector.h"

#include <set>
#include <utility>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

constexpr int kKeysPerSnapshotMessage = 4096;

Error AttemptReplaced() {
  return {ECANCELED, "this attempt was disconnected, or replaced by a later one"};
}

}  // namespace

void Connector::Handle(const ClientCall& call, const v1::ConnectRequest& request) {
  if (request.connections_size() > protocol::kMaxBatch) {
    return env_.Fail(call.id, BatchTooLarge(request.connections_size()));
  }
  if (!env_.StartWaitOrFail(call, request.connections_size())) return;
  Domain& domain = call.domain;
  const Deadlines deadlines = env_.DeadlinesOf(call, request.patience().timeout_ms(),
                                               request.patience().answer_within_ms());
  ConnectCall waiting{.client = call.client, .answers_early = deadlines.answers_early()};
  ItemErrors errors;
  for (const v1::ConnectionRequest& wanted : request.connections()) {
    v1::Connected& result = *waiting.reply.add_results();
    ConnectCall::Item& item = waiting.items.emplace_back();
    if (const Status valid = CheckRequest(wanted); !valid.ok()) {
      *result.mutable_error() = errors.Convert(valid.error());
      continue;
    }
    item = {{call.client, wanted.id().node(), wanted.id().endpoint()}, wanted.id().generation()};
    StartAttempt(domain, item.slot, wanted, deadlines.give_up);
  }
  // This needs a second pass, since a later item may have replaced the attempt of an earlier one.
  std::set<ConnectionSlot> awaited;
  for (const auto& [slot, generation] : waiting.items) {
    const Connection* connection = domain.connections.FindAttempt(slot, generation);
    if (connection && !connection->established()) awaited.insert(slot);
  }
  if (awaited.empty()) return AnswerConnect(domain, call.id, std::move(waiting));
  waiting.timeout = env_.RunAt(deadlines.answer, [this, domain_id = domain.id(), id = call.id] {
    Domain& late = domains_.at(domain_id);
    AnswerConnect(late, id, late.connect_calls.Remove(id));
  });
  domain.connect_calls.Add(call.id, std::move(waiting), awaited);
}

void Connector::Handle(const ClientCall& call, const v1::DisconnectRequest& request) {
  const int longest = std::max(request.connections_size(), request.kept_size());
  if (longest > protocol::kMaxBatch) return env_.Fail(call.id, BatchTooLarge(longest));
  for (const v1::IdleConnection& kept : request.kept()) PassOnKept(call, kept);
  for (const v1::ConnectionId& id : request.connections()) {
    const ConnectionSlot slot{call.client, id.node(), id.endpoint()};
    const Connection* connection = Find(call.domain.connections.all(), slot);
    if (connection && connection->generation <= id.generation()) {
      EndConnection(call.domain, slot, AttemptReplaced());
      if (request.evicted()) env_.Emit(effect::Count{effect::Count::kEviction});
    }
    // The Connect of this generation may still be on its way.
    if (env_.settings().HasNode(slot.node)) {
      call.domain.connections.RememberEnd(slot, id.generation(), AttemptReplaced());
    }
  }
  env_.Reply(call.id, v1::DisconnectReply());
}

// Either end of the connection may have asked.
void Connector::PassOnKept(const ClientCall& call, const v1::IdleConnection& kept) {
  const ConnectionSlot slot{call.client, kept.id().node(), kept.id().endpoint()};
  const uint64_t generation = kept.id().generation();
  if (!call.domain.connections.FindAttempt(slot, generation)) return;
  shortages_.OnConnectionKept(call.domain, OutgoingRef{slot, generation}, kept.idle_us());
  v1::PeerRequest message;
  *message.mutable_kept()->mutable_key() = KeyOf(slot, generation);
  message.mutable_kept()->set_idle_us(kept.idle_us());
  links_.SendRequest(slot.node, std::move(message));
}

Status Connector::CheckRequest(const v1::ConnectionRequest& request) const {
  const std::string& peer = request.id().node();
  if (!env_.settings().HasNode(peer)) return UnknownNode(peer, env_.node_name());
  if (request.id().generation() == 0) return Error{EINVAL, "a generation is at least 1"};
  if (request.send_qpn() > verbs::kMaxNumber) {
    return Error{EINVAL, StrCat("a QP number has 24 bits, unlike ", request.send_qpn())};
  }
  return {};
}

// Each connection costs a receive QP on some node, so the QP quotas bound connections too.
Status Connector::CheckRoomForConnection(const Domain& domain) const {
  if (!domain.port().active()) return PortDown(domain.port(), env_.node_name());
  return domains_.CheckQpQuota(domain, "connections",
                               [](const Domain& each) { return each.connections.size(); });
}

// Does nothing if the slot has already seen this generation or a later one.
void Connector::StartAttempt(Domain& domain, const ConnectionSlot& slot,
                             const v1::ConnectionRequest& request, Time give_up) {
  const uint64_t generation = request.id().generation();
  const EndedConnection* ended = Find(domain.connections.EndedOf(slot.client), slot);
  if (ended && ended->generation >= generation) return;
  if (const Connection* current = Find(domain.connections.all(), slot)) {
    if (current->generation >= generation) return;
    EndConnection(domain, slot, AttemptReplaced());
  }
  if (const Status room = CheckRoomForConnection(domain); !room.ok()) {
    CountFailure(domain, room.error());
    return domain.connections.RememberEnd(slot, generation, room.error());
  }
  const TimerId timeout =
      env_.RunAt(give_up, [this, peer = slot.node, key = KeyOf(slot, generation)] {
        const Attempt late = FindAttempt(peer, key).value();
        FailAttempt(late, ConnectTimedOut(late.domain, late.slot));
      });
  domain.connections.Add(slot, request, timeout);
  // The peer may not have opened the domain yet. With this subscription it tells this node when it
  // does, and the request is then repeated.
  subscriber_.Subscribe(domain, slot.node);
  RequestReceiveQp(domain, slot);
}

void Connector::RequestReceiveQp(Domain& domain, const ConnectionSlot& slot) {
  domain.connections.MarkRequested(slot);
  const Connection& connection = domain.connections.at(slot);
  v1::PeerRequest message;
  v1::PeerConnect& request = *message.mutable_connect();
  *request.mutable_key() = KeyOf(slot, connection.generation);
  *request.mutable_domain() = ToProto(domain.key());
  request.set_send_qpn(connection.send_qpn);
  request.set_evictable(connection.evictable);
  request.set_repair(connection.repair);
  *request.mutable_address() = domain.port().address();
  const JobLabel& label = domain.clients.at(slot.client).label;
  if (!label.empty()) *request.mutable_labels() = ToProto(label);
  links_.SendRequest(slot.node, std::move(message));
}

std::optional<Connector::Attempt> Connector::FindAttempt(const std::string& peer,
                                                         const v1::ConnectionKey& key) {
  ConnectionSlot slot{ClientId{key.client()}, peer, key.endpoint()};
  Domain* domain = domains_.FindByClient(slot.client);
  if (!domain) return std::nullopt;
  const Connection* connection = domain->connections.FindAttempt(slot, key.generation());
  if (!connection) return std::nullopt;
  return Attempt{*domain, std::move(slot), *connection};
}

void Connector::OnPeerAnswer(const std::string& peer, const v1::PeerConnected& answer) {
  const std::optional<Attempt> attempt = FindAttempt(peer, answer.key());
  if (!attempt || attempt->connection.accepted()) return;
  Domain& domain = attempt->domain;
  if (answer.no_domain()) return domain.connections.MarkWaitingForDomain(attempt->slot);
  if (answer.has_error()) {
    return FailAttempt(*attempt, ConnectFailed(peer, FromProto(answer.error())));
  }
  domain.connections.MarkAccepted(attempt->slot, answer);
  // If this node's address changes meanwhile, the attempt ends, so an outdated path is never used.
  domain.RunJob(job::ResolvePath{peer, answer.address(), attempt->connection.repair},
                [this, peer, key = answer.key()](const JobResult<job::ResolvePath>& path) {
                  OnPathResolved(peer, key, path);
                });
}

void Connector::OnPathResolved(const std::string& peer, const v1::ConnectionKey& key,
                               const JobResult<job::ResolvePath>& path) {
  const std::optional<Attempt> attempt = FindAttempt(peer, key);
  if (!attempt || attempt->connection.phase != Connection::kResolvingPath) return;
  if (!path.ok()) return FailAttempt(*attempt, ConnectFailed(peer, path.error()));
  attempt->domain.connections.MarkEstablished(attempt->slot, *path);
  env_.Emit(effect::Count{.what = effect::Count::kConnected,
                          .latency = env_.now() - attempt->connection.created});
  if (attempt->connection.repair) env_.Emit(effect::Count{effect::Count::kRepair});
  if (attempt->connection.evictable) {
    shortages_.OnConnectionMade(attempt->domain, OutgoingRef{attempt->slot, key.generation()});
  }
  AnswerFinishedCalls(attempt->domain, attempt->slot);
}

void Connector::OnPeerLostConnection(const std::string& peer, const v1::PeerConnectionLost& lost) {
  if (const std::optional<Attempt> attempt = FindAttempt(peer, lost.key())) {
    LoseConnection(attempt->domain, attempt->slot, FromProto(lost.reason()));
  }
}

void Connector::OnPeerAsksToRenew(const std::string& peer, const v1::ConnectionKey& key) {
  if (const std::optional<Attempt> attempt = FindAttempt(peer, key)) {
    v1::Event event;
    *event.mutable_renew_connection() = IdOf(attempt->slot, key.generation());
    attempt->domain.clients.Notify(attempt->slot.client, std::move(event));
  }
}

void Connector::OnPeerAsksToEvict(const std::string& peer, const v1::PeerIdleConnection& request) {
  if (const std::optional<Attempt> attempt = FindAttempt(peer, request.key())) {
    v1::Event event;
    *event.mutable_evict_connection()->mutable_id() =
        IdOf(attempt->slot, request.key().generation());
    event.mutable_evict_connection()->set_idle_us(request.idle_us());
    attempt->domain.clients.Notify(attempt->slot.client, std::move(event));
  }
}

void Connector::SendSnapshot(const std::string& peer) {
  v1::PeerRequest message;
  for (const auto& [id, domain] : domains_.all()) {
    for (const ConnectionSlot& slot : domain.connections.SlotsTo(peer)) {
      const Connection& connection = domain.connections.at(slot);
      v1::Snapshot& snapshot = *message.mutable_snapshot();
      *(connection.accepted() ? snapshot.add_established() : snapshot.add_pending()) =
          KeyOf(slot, connection.generation);
      if (snapshot.established_size() + snapshot.pending_size() == kKeysPerSnapshotMessage) {
        links_.SendRequest(peer, std::exchange(message, {}));
      }
    }
  }
  message.mutable_snapshot()->set_complete(true);
  links_.SendRequest(peer, std::move(message));
}

void Connector::RetryUnaccepted(Domain& domain, const std::string& peer) {
  for (const ConnectionSlot& slot : domain.connections.SlotsTo(peer)) {
    if (!domain.connections.at(slot).accepted()) RequestReceiveQp(domain, slot);
  }
}

void Connector::RetryWaitingForDomain(Domain& domain, const std::string& peer) {
  for (const ConnectionSlot& slot : domain.connections.SlotsTo(peer)) {
    if (domain.connections.at(slot).phase == Connection::kWaitingForDomain) {
      RequestReceiveQp(domain, slot);
    }
  }
}

void Connector::LoseConnection(Domain& domain, const ConnectionSlot& slot, const Error& reason) {
  const Connection& connection = domain.connections.at(slot);
  if (connection.established()) {
    v1::Event event;
    *event.mutable_connection_lost()->mutable_id() = IdOf(slot, connection.generation);
    *event.mutable_connection_lost()->mutable_reason() = ToProto(reason);
    domain.clients.Notify(slot.client, std::move(event));
  }
  EndConnection(domain, slot, reason);
}

void Connector::ForgetClient(Domain& domain, ClientId client) {
  for (CallId call : domain.connect_calls.CallsOf(client)) {
    env_.Fail(call, ClientEnded());
    domain.connect_calls.Remove(call);
  }
  for (const ConnectionSlot& slot : domain.connections.SlotsOf(client)) {
    EndConnection(domain, slot, {});
  }
  domain.connections.ForgetEndsOf(client);
}

void Connector::FailAttempt(const Attempt& attempt, const Error& error) {
  CountFailure(attempt.domain, error);
  EndConnection(attempt.domain, attempt.slot, error);
}

void Connector::CountFailure(Domain& domain, const Error& error) {
  domain.connections.CountFailure();
  env_.Emit(effect::Count{effect::Count::kConnectFailed, error.code});
  env_.Log(Severity::kWarning, "connect", StrCat(Describe(domain.key()), ": ", error.message));
}

void Connector::EndConnection(Domain& domain, const ConnectionSlot& slot, const Error& reason) {
  v1::PeerRequest message;
  *message.mutable_disconnect() = KeyOf(slot, domain.connections.at(slot).generation);
  domain.connections.Remove(slot, reason);
  links_.SendRequest(slot.node, std::move(message));
  shortages_.OnQpFreed(domain);
  AnswerFinishedCalls(domain, slot);
}

void Connector::AnswerFinishedCalls(Domain& domain, const ConnectionSlot& slot) {
  for (CallId call : domain.connect_calls.FinishAttempt(slot)) {
    AnswerConnect(domain, call, domain.connect_calls.Remove(call));
  }
}

void Connector::AnswerConnect(const Domain& domain, CallId id, ConnectCall call) {
  ItemErrors errors;
  for (size_t i = 0; i < call.items.size(); ++i) {
    v1::Connected& result = *call.reply.mutable_results(static_cast<int>(i));
    if (result.has_error()) continue;
    const Result<const Connection*> outcome = OutcomeOf(domain, call.items[i], call.answers_early);
    if (!outcome.ok()) {
      *result.mutable_error() = errors.Convert(outcome.error());
      continue;
    }
    const Connection& connection = **outcome;
    result.set_receive_qpn(connection.receive_qpn);
    result.set_psn(connection.psn);
    *result.mutable_path() = *connection.path;
    result.mutable_epoch()->set_domain_incarnation(connection.remote_domain);
    result.mutable_epoch()->set_withdrawals(connection.remote_withdrawals);
  }
  env_.Reply(id, std::move(call.reply));
}

// An error unless the item's connection is established.
Result<const Connection*> Connector::OutcomeOf(const Domain& domain, const ConnectCall::Item& item,
                                               bool answers_early) const {
  const Connection* connection = domain.connections.FindAttempt(item.slot, item.generation);
  if (!connection) {
    const EndedConnection* ended = Find(domain.connections.EndedOf(item.slot.client), item.slot);
    return ended && ended->generation == item.generation ? ended->reason : AttemptReplaced();
  }
  if (connection->established()) return connection;
  if (answers_early) return Error{EINPROGRESS, "still connecting"};
  return ConnectTimedOut(domain, item.slot);
}

std::string Connector::DescribeConnect(const std::string& peer) const {
  return StrCat("connect ", env_.node_name(), " -> ", peer);
}

Error Connector::ConnectFailed(const std::string& peer, const Error& cause) const {
  return {cause.code, StrCat(DescribeConnect(peer), ": ", cause.message)};
}

Error Connector::ConnectTimedOut(const Domain& domain, const ConnectionSlot& slot) const {
  return {ETIMEDOUT, StrCat(DescribeConnect(slot.node), " timed out after ",
                            Describe(env_.now() - domain.connections.at(slot).created), ": ",
                            ExplainPending(domain, slot))};
}

std::string Connector::ExplainPending(const Domain& domain, const ConnectionSlot& slot) const {
  const std::string& peer = slot.node;
  const Connection::Phase phase = domain.connections.at(slot).phase;
  if (phase == Connection::kResolvingPath) {
    return StrCat("the route over the fabric is not resolved; try `xrcctl peer ping ", peer, "`");
  }
  if (phase == Connection::kWaitingForDomain && links_.at(peer).up()) {
    return StrCat("no process on ", peer, " has opened ", Describe(domain.key()));
  }
  return links_.ExplainSilence(peer);
}

}  // namespace xrcm::daemon
