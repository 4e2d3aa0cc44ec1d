// Resolve and CheckQueue: questions to the directories, which may have to wait.
#include <algorithm>

#include "daemon/core/rules.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

// A dying process loses its SRQs a moment before its daemon sees it die.
constexpr Time kGraceForDeath = std::chrono::milliseconds(500);
// A client that asks again this soon has been waiting all along.
constexpr Time kSameWait = std::chrono::seconds(1);

bool Synced(const Node& node, const std::string& peer, const Lookup::Part& part) {
  return part.sync != 0 && node.links.at(peer).out.synced >= part.sync;
}

bool Holds(const Directory& directory, QueueKey key, QueueId id) {
  const v1::Queue* queue = Find(directory.queues, key);
  return queue && queue->incarnation() == Raw(id);
}

// Whether the lookup has no more to wait for on that node.
bool Settled(const Node& node, const Domain& domain, Lookup& lookup, const std::string& peer) {
  Lookup::Part& part = lookup.open.at(peer);
  const Directory& directory = domain.directories.at(peer);
  if (!directory.received) return false;
  if (Synced(node, peer, part)) return true;
  if (lookup.kind == Lookup::kCheck) return !Holds(directory, part.missing[0], lookup.checked);
  // Stopping at the first that is missing keeps the cost of each change constant.
  while (!part.missing.empty() && directory.queues.contains(part.missing.back())) {
    part.missing.pop_back();
  }
  return part.missing.empty();
}

Error Unresolved(const Node& node, const Domain& domain, const Lookup& lookup,
                 const std::string& peer, QueueKey key) {
  if (!node.Knows(peer)) return UnknownNode(peer, node.settings.node);
  if (!lookup.open.contains(peer)) {
    return {ENOENT,
            StrCat(Describe(key), " is not published on ", peer, " in ", Describe(domain.key))};
  }
  if (lookup.partial_answer) return {EINPROGRESS, "still waiting"};
  return {ETIMEDOUT, StrCat("resolve of ", Describe(key), " on ", peer, " timed out after ",
                            Describe(node.now - lookup.created), ": ",
                            WhyUnresolved(node, domain, peer, key))};
}

void AnswerResolve(Node& node, const Domain& domain, CallId call, const Lookup& lookup) {
  v1::ResolveReply reply;
  int failure = 0;
  size_t words = 0;
  for (const auto& [index, key] : lookup.items) {
    const std::string& peer = lookup.nodes[index];
    const Directory* directory = Find(domain.directories, peer);
    v1::Resolved& result = *reply.add_results();
    if (const v1::Queue* queue = directory ? Find(directory->queues, key) : nullptr) {
      *result.mutable_queue() = *queue;
      *result.mutable_epoch() = directory->epoch;
      continue;
    }
    const Error error = Unresolved(node, domain, lookup, peer, key);
    if (error.code != EINPROGRESS) failure = error.code;
    *result.mutable_error() = ToWireWithin(error, words);
  }
  if (failure != 0) node.Emit(effect::Count{effect::Count::kResolveFailed, failure});
  node.Reply(call, std::move(reply));
}

void AnswerCheck(Node& node, const Domain& domain, CallId call, const Lookup& lookup) {
  const std::string& peer = lookup.nodes[0];
  if (!lookup.open.empty()) {
    return node.Fail(
        call, {ETIMEDOUT, StrCat("cannot tell whether ", Describe(lookup.items[0].second), " on ",
                                 peer, " is gone: ", WhySilent(node, peer))});
  }
  v1::CheckQueueReply reply;
  reply.set_gone(!Holds(domain.directories.at(peer), lookup.items[0].second, lookup.checked));
  node.Reply(call, std::move(reply));
}

void Answer(Node& node, const Domain& domain, CallId call, const Lookup& lookup) {
  (lookup.kind == Lookup::kCheck ? AnswerCheck : AnswerResolve)(node, domain, call, lookup);
}

Lookup Remove(Node& node, Domain& domain, CallId call) {
  Lookup lookup = std::move(domain.lookups.extract(call).mapped());
  node.Cancel(lookup.timeout);
  for (const auto& [peer, part] : lookup.open) {
    Directory& directory = domain.directories.at(peer);
    directory.lookups.erase(call);
    directory.given_up = node.now;
  }
  return lookup;
}

void AddItem(Lookup& lookup, std::map<std::string, uint32_t>& index_of,
             const v1::Destination& destination) {
  // No node has a name this long, and a waiting call must not hold on to all of it.
  const std::string peer = destination.node().substr(0, protocol::kMaxNameBytes);
  const auto [at, added] = index_of.try_emplace(peer, lookup.nodes.size());
  if (added) lookup.nodes.push_back(peer);
  lookup.items.emplace_back(at->second, FromWire(destination.key()));
}

void Start(Node& node, const Session& session, const Call& call, Lookup lookup, Time answer_at) {
  Domain& domain = session.domain;
  lookup.client = session.id;
  lookup.created = node.now;
  for (const auto& [index, key] : lookup.items) {
    if (node.Knows(lookup.nodes[index])) lookup.open[lookup.nodes[index]].missing.push_back(key);
  }
  std::erase_if(lookup.open, [&](const auto& part) {
    DirectoryOf(node, domain, part.first).readers.insert(session.id);
    return Settled(node, domain, lookup, part.first);
  });
  if (lookup.open.empty()) return Answer(node, domain, call.id, lookup);

  if (!node.HoldOrFail(call, lookup.items.size())) return;
  for (auto& [peer, part] : lookup.open) {
    Directory& directory = domain.directories.at(peer);
    if (directory.lookups.empty() && node.now - directory.given_up > kSameWait) {
      directory.awaited_since = node.now;
    }
    directory.lookups.insert(call.id);
    if (lookup.kind == Lookup::kMustExist) part.sync = Sync(node, peer);
  }
  lookup.timeout = node.At(answer_at, [domain_id = domain.id, id = call.id](Node& n) {
    Domain& late = n.domains.at(domain_id);
    Answer(n, late, id, Remove(n, late, id));
  });
  domain.lookups[call.id] = std::move(lookup);
}

}  // namespace

Deadlines DeadlinesOf(const Node& node, const Call& call, const v1::Patience& patience) {
  using std::chrono::milliseconds;
  const milliseconds asked(patience.timeout_ms() ? patience.timeout_ms()
                                                 : protocol::kDefaultTimeoutMs);
  const Time give_up = node.now + std::min(asked, node.settings.timers.max_wait);
  const Time latest = std::min(give_up, call.deadline);
  if (patience.answer_within_ms() == 0) return {latest, latest};
  return {std::min(latest, node.now + Time(milliseconds(patience.answer_within_ms()))), give_up};
}

void RecheckLookups(Node& node, Domain& domain, const std::string& peer) {
  std::set<CallId>& waiting = domain.directories.at(peer).lookups;
  for (auto at = waiting.begin(); at != waiting.end();) {
    const CallId call = *at;
    Lookup& lookup = domain.lookups.at(call);
    if (!Settled(node, domain, lookup, peer)) {
      ++at;
      continue;
    }
    at = waiting.erase(at);
    lookup.open.erase(peer);
    if (lookup.open.empty()) Answer(node, domain, call, Remove(node, domain, call));
  }
}

void CancelLookups(Node& node, Domain& domain, ClientId client) {
  for (auto at = domain.lookups.begin(); at != domain.lookups.end();) {
    const auto& [call, lookup] = *at++;
    if (lookup.client != client) continue;
    node.Fail(call, ClientEnded());
    Remove(node, domain, call);
  }
}

std::string WhyUnresolved(const Node& node, const Domain& domain, const std::string& peer,
                          QueueKey key) {
  const Directory& directory = domain.directories.at(peer);
  if (!directory.received || node.links.at(peer).out.phase != Outbound::kUp) {
    return WhySilent(node, peer);
  }
  if (directory.epoch.domain_incarnation() == 0) {
    return StrCat("no process on ", peer, " has opened ", Describe(domain.key));
  }
  return StrCat(Describe(key), " has not published a queue on ", peer, " in ",
                Describe(domain.key));
}

void Handle(Node& node, const Call& call, const v1::ResolveRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  if (request.destinations_size() > protocol::kMaxBatch) {
    return node.Fail(call.id, BatchTooLarge(request.destinations_size()));
  }
  const Deadlines deadlines = DeadlinesOf(node, call, request.patience());
  Lookup lookup{.kind = request.must_exist() ? Lookup::kMustExist : Lookup::kWaitFor,
                .partial_answer = deadlines.answer < deadlines.give_up};
  std::map<std::string, uint32_t> index_of;
  for (const v1::Destination& destination : request.destinations()) {
    AddItem(lookup, index_of, destination);
  }
  Start(node, *session, call, std::move(lookup), deadlines.answer);
}

void Handle(Node& node, const Call& call, const v1::CheckQueueRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  const std::string& peer = request.destination().node();
  if (!node.Knows(peer)) return node.Fail(call.id, UnknownNode(peer, node.settings.node));
  v1::Patience patience;
  patience.set_timeout_ms(request.timeout_ms());
  Start(node, *session, call,
        {.kind = Lookup::kCheck,
         .nodes = {peer},
         .items = {{0, FromWire(request.destination().key())}},
         .checked = QueueId{request.incarnation()}},
        DeadlinesOf(node, call, patience).answer);
  if (!session->domain.lookups.contains(call.id)) return;
  node.At(node.now + kGraceForDeath, [domain_id = session->domain.id, id = call.id, peer](Node& n) {
    Domain* domain = n.FindDomain(domain_id);
    Lookup* lookup = domain ? Find(domain->lookups, id) : nullptr;
    if (lookup) lookup->open.at(peer).sync = Sync(n, peer);
  });
}

}  // namespace xrcm::daemon
