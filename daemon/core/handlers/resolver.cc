#include "daemon/core/handlers/resolver.h"

#include <map>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

// The kernel destroys a dying process's SRQs a moment before its daemon sees it exit. So a
// CheckQueue waits this long before it accepts that the queue is still there.
constexpr Time kGraceForDeath = std::chrono::milliseconds(500);

void ListNeighbours(const Directory& directory, QueueKey key, int& room, v1::Resolved& result) {
  for (auto at = directory.queues.begin(); at != directory.queues.end() && room > 0; ++at) {
    // A queue that is skipped uses up room too, so that one reply never scans more than kMaxBatch.
    --room;
    if (at->first.index == key.index && at->first != key) result.add_neighbours(at->first.rank);
  }
}

}  // namespace

void Resolver::Handle(const ClientCall& call, const v1::ResolveRequest& request) {
  env_.Emit(effect::Count{effect::Count::kResolveCall});
  if (request.destinations_size() > protocol::kMaxBatch) {
    return env_.Fail(call.id, BatchTooLarge(request.destinations_size()));
  }
  const Deadlines deadlines = env_.DeadlinesOf(call, request.patience().timeout_ms(),
                                               request.patience().answer_within_ms());
  Lookup lookup{.kind = request.must_exist() ? Lookup::kMustExist : Lookup::kWaitFor,
                .lists_neighbours = request.list_neighbours(),
                .answers_early = deadlines.answers_early()};
  std::map<std::string, uint32_t> index_of;
  for (const v1::Destination& destination : request.destinations()) {
    // No real node has a longer name, and cutting it bounds the memory of a waiting call.
    const std::string peer = destination.node().substr(0, protocol::kMaxNameBytes);
    const auto [at, added] = index_of.try_emplace(peer, lookup.nodes.size());
    if (added) lookup.nodes.push_back(peer);
    lookup.items.emplace_back(at->second, FromProto(destination.key()));
  }
  StartLookup(call, std::move(lookup), deadlines.answer);
}

void Resolver::Handle(const ClientCall& call, const v1::CheckQueueRequest& request) {
  const std::string& peer = request.destination().node();
  if (!env_.settings().HasNode(peer))
    return env_.Fail(call.id, UnknownNode(peer, env_.node_name()));
  StartLookup(call,
              {.kind = Lookup::kCheck,
               .nodes = {peer},
               .items = {{0, FromProto(request.destination().key())}},
               .checked = QueueId{request.incarnation()}},
              env_.DeadlinesOf(call, request.timeout_ms()).answer);
  if (!call.domain.lookups.all().contains(call.id)) return;
  env_.RunAfter(kGraceForDeath, [this, domain_id = call.domain.id(), id = call.id, peer] {
    Domain* domain = domains_.FindById(domain_id);
    if (domain && domain->lookups.all().contains(id)) {
      domain->lookups.SetSync(id, peer, links_.RequestSync(peer));
    }
  });
}

void Resolver::StartLookup(const ClientCall& call, Lookup lookup, Time answer_at) {
  Domain& domain = call.domain;
  lookup.client = call.client;
  lookup.created = env_.now();
  for (const auto& [index, key] : lookup.items) {
    const std::string& peer = lookup.nodes[index];
    if (env_.settings().HasNode(peer)) lookup.unfinished[peer].missing.push_back(key);
  }
  std::erase_if(lookup.unfinished, [&](const auto& part) {
    const std::string& peer = part.first;
    subscriber_.Subscribe(domain, peer);
    domain.directories.AddReader(peer, call.client);
    return lookup.Advance(peer, domain.directories.at(peer), links_.at(peer).synced);
  });
  if (lookup.unfinished.empty()) return AnswerLookup(domain, call.id, lookup);

  if (!env_.StartWaitOrFail(call, lookup.items.size())) return;
  if (lookup.kind == Lookup::kMustExist) {
    for (auto& [peer, part] : lookup.unfinished) part.sync = links_.RequestSync(peer);
  }
  lookup.timeout = env_.RunAt(answer_at, [this, domain_id = domain.id(), id = call.id] {
    Domain& waiting = domains_.at(domain_id);
    AnswerLookup(waiting, id, waiting.lookups.Remove(id));
  });
  domain.lookups.Add(call.id, std::move(lookup));
}

void Resolver::RecheckLookups(Domain& domain, const std::string& peer) {
  if (!domain.directories.Contains(peer)) return;
  const uint64_t synced = links_.at(peer).synced;
  for (CallId call : domain.lookups.AdvanceAll(peer, domain.directories.at(peer), synced)) {
    AnswerLookup(domain, call, domain.lookups.Remove(call));
  }
}

void Resolver::ForgetClient(Domain& domain, ClientId client) {
  for (CallId call : domain.lookups.CallsOf(client)) {
    env_.Fail(call, ClientEnded());
    domain.lookups.Remove(call);
  }
  domain.directories.RemoveReader(client);
}

void Resolver::AnswerLookup(Domain& domain, CallId call, const Lookup& lookup) {
  if (lookup.kind == Lookup::kCheck) return AnswerCheck(domain, call, lookup);
  AnswerResolve(domain, call, lookup);
}

void Resolver::AnswerResolve(Domain& domain, CallId call, const Lookup& lookup) {
  v1::ResolveReply reply;
  int failure = 0;
  ItemErrors errors;
  std::vector<bool> to_list(lookup.nodes.size(), lookup.lists_neighbours);
  int room = protocol::kMaxBatch;
  for (const auto& [index, key] : lookup.items) {
    const std::string& peer = lookup.nodes[index];
    v1::Resolved& result = *reply.add_results();
    if (const v1::Queue* queue = domain.directories.ReadQueue(peer, key, lookup.client)) {
      *result.mutable_queue() = *queue;
      *result.mutable_epoch() = domain.directories.at(peer).epoch;
      if (to_list[index]) ListNeighbours(domain.directories.at(peer), key, room, result);
      to_list[index] = false;
      continue;
    }
    const Error error = ErrorForItem(domain, lookup, peer, key);
    if (error.code != EINPROGRESS) failure = error.code;
    *result.mutable_error() = errors.Convert(error);
  }
  if (failure != 0) env_.Emit(effect::Count{effect::Count::kResolveFailed, failure});
  env_.Reply(call, std::move(reply));
}

void Resolver::AnswerCheck(const Domain& domain, CallId call, const Lookup& lookup) {
  const std::string& peer = lookup.nodes[0];
  const QueueKey key = lookup.items[0].second;
  if (!lookup.unfinished.empty()) {
    return env_.Fail(call, {ETIMEDOUT, StrCat("cannot tell whether ", Describe(key), " on ", peer,
                                              " is gone: ", links_.ExplainSilence(peer))});
  }
  v1::CheckQueueReply reply;
  reply.set_gone(!domain.directories.at(peer).Contains(key, lookup.checked));
  env_.Reply(call, std::move(reply));
}

Error Resolver::ErrorForItem(const Domain& domain, const Lookup& lookup, const std::string& peer,
                             QueueKey key) const {
  if (!env_.settings().HasNode(peer)) return UnknownNode(peer, env_.node_name());
  if (!lookup.unfinished.contains(peer)) {
    return {ENOENT,
            StrCat(Describe(key), " is not published on ", peer, " in ", Describe(domain.key()))};
  }
  if (lookup.answers_early) return {EINPROGRESS, "still waiting"};
  return {ETIMEDOUT, StrCat("resolve of ", Describe(key), " on ", peer, " timed out after ",
                            Describe(env_.now() - lookup.created), ": ",
                            ExplainUnresolved(domain, peer, key))};
}

std::string Resolver::ExplainUnresolved(const Domain& domain, const std::string& peer,
                                        QueueKey key) const {
  const Directory& directory = domain.directories.at(peer);
  if (!directory.received || !links_.at(peer).up()) return links_.ExplainSilence(peer);
  if (!directory.domain_exists()) {
    return StrCat("no process on ", peer, " has opened ", Describe(domain.key()));
  }
  return StrCat(Describe(key), " has not published a queue on ", peer, " in ",
                Describe(domain.key()));
}

}  // namespace xrcm::daemon
