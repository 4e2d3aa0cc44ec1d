#include "daemon/core/admin/explainer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/admin/matching.h"
#include "daemon/core/admin/page.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {
namespace {

// A user's lookups can hold millions of destinations, and the loop must not stall on them.
constexpr size_t kMostWaitsExamined = 65536;

}  // namespace

// One finding for each cause, with all the local processes that it holds up.
class Explainer::Findings {
 public:
  struct Cause {
    std::string kind;
    std::string node;
    std::optional<QueueKey> key;
    friend auto operator<=>(const Cause&, const Cause&) = default;
  };
  struct Entry {
    std::set<uint32_t> pids;
    Time since;
    std::string detail;
  };

  explicit Findings(const v1::Filter& filter) : job_(KeepOnlyJob(filter)) {}

  // Other jobs may share the domain. What holds up only their clients is left out.
  const v1::Filter& job() const { return job_; }
  const std::map<Cause, Entry>& all() const { return entries_; }

  // `detail` is called only if the cause is new.
  void Add(Cause cause, const Client* held_up, Time since,
           const std::function<std::string()>& detail) {
    if (held_up && !JobMatches(job_, held_up->label)) return;
    const auto [at, added] = entries_.try_emplace(std::move(cause), Entry{.since = since});
    if (added) at->second.detail = detail();
    at->second.since = std::min(at->second.since, since);
    if (held_up) at->second.pids.insert(held_up->process.pid);
  }

 private:
  const v1::Filter job_;
  std::map<Cause, Entry> entries_;
};

void Explainer::ExplainDomain(const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ExplainDomainReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, filter)) {
    reply.set_domains(reply.domains() + 1);
    if (page.full()) continue;
    Findings findings(filter);
    ExamineLookups(*domain, findings);
    for (const auto& [id, client] : domain->clients.all()) ExamineClient(*domain, id, findings);
    ExamineQps(*domain, findings);
    ExamineLinks(*domain, findings);

    const Page::Position start(domain->key());
    for (const auto& [cause, entry] : findings.all()) {
      if (filter.has_node() && filter.node() != cause.node) continue;
      const QueueKey key = cause.key.value_or(QueueKey());
      if (!page.TryAdd(start.With(cause.kind).With(cause.node).With(key.rank).With(key.index))) {
        continue;
      }
      v1::Finding& finding = *reply.add_findings();
      *finding.mutable_domain() = ToProto(domain->key());
      finding.set_kind(cause.kind);
      finding.set_node(cause.node);
      if (cause.key) *finding.mutable_key() = ToProto(key);
      finding.mutable_pids()->Add(entry.pids.begin(), entry.pids.end());
      finding.set_age_ms(env_.AgeMs(entry.since));
      finding.set_detail(entry.detail);
    }
  }
  reply.set_next_page_token(page.next_token());
  env_.Reply(call.id, std::move(reply));
}

void Explainer::ExamineLookups(const Domain& domain, Findings& findings) const {
  size_t examined = 0;
  for (const auto& [call, lookup] : domain.lookups.all()) {
    if (lookup.kind == Lookup::kCheck) continue;
    for (const auto& part : lookup.unfinished) {
      const std::string& peer = part.first;
      const Directory& directory = domain.directories.at(peer);
      for (QueueKey key : part.second.missing) {
        if (++examined > kMostWaitsExamined) {
          return findings.Add({"more-waits", env_.node_name()}, nullptr, lookup.created, [] {
            return StrCat("only the first ", kMostWaitsExamined,
                          " awaited destinations were examined");
          });
        }
        if (directory.queues.contains(key)) continue;
        findings.Add({"unpublished", peer, key}, &domain.clients.at(lookup.client),
                     domain.lookups.AwaitedSince(peer),
                     [&] { return resolver_.ExplainUnresolved(domain, peer, key); });
      }
    }
  }
}

void Explainer::ExamineClient(const Domain& domain, ClientId id, Findings& findings) const {
  const Client& client = domain.clients.at(id);
  for (const ConnectionSlot& slot : domain.connections.SlotsOf(id)) {
    const Connection& connection = domain.connections.at(slot);
    if (connection.established()) continue;
    findings.Add({"pending-connect", slot.node}, &client, connection.created,
                 [&] { return connector_.ExplainPending(domain, slot); });
  }
  for (const auto& entry : domain.connections.EndedOf(id)) {
    const EndedConnection& ended = entry.second;
    if (ended.reason.code == ECANCELED || domain.connections.all().contains(entry.first)) continue;
    findings.Add({"broken-connection", entry.first.node}, &client, ended.when,
                 [&] { return ended.reason.message; });
  }
  if (!client.has_stream()) {
    findings.Add({"detached-client", env_.node_name()}, &client, env_.now(), [] {
      return "the process lives but has no stream to the daemon: it may be stopped, or have called "
             "exec";
    });
  }
  if (!domain.port().active()) {
    findings.Add({"port-down", env_.node_name()}, &client, env_.now(),
                 [&] { return PortDown(domain.port(), env_.node_name()).message; });
  }
}

void Explainer::ExamineQps(const Domain& domain, Findings& findings) const {
  for (const auto& entry : domain.qps.all()) {
    const ReceiveQp& qp = entry.second;
    if (qp.state != IBV_QPS_ERR || !QpMatches(findings.job(), domain, qp)) continue;
    const auto holder = std::ranges::find_if(qp.clients, [&](ClientId id) {
      return ClientMatches(findings.job(), domain.clients.at(id));
    });
    findings.Add({"broken-connection", qp.sender ? qp.sender->node : env_.node_name()},
                 holder == qp.clients.end() ? nullptr : &domain.clients.at(*holder), env_.now(),
                 [&] { return StrCat("receive QP ", qp.qpn, " is in ERR"); });
  }
}

void Explainer::ExamineLinks(const Domain& domain, Findings& findings) const {
  for (const auto& entry : domain.directories.all()) {
    const std::string& peer = entry.first;
    const PeerLink& link = links_.at(peer);
    if (link.up()) continue;
    findings.Add({"peer-down", peer}, nullptr, link.since,
                 [&] { return links_.ExplainSilence(peer); });
  }
}

}  // namespace xrcm::daemon
