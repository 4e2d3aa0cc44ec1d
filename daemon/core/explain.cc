// `xrcctl domain why`: what a domain waits for, and what is broken in it.
#include "absl/strings/str_format.h"
#include "daemon/core/listing.h"
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

// A user's waits can hold millions of destinations, and the loop must not stall on them.
constexpr size_t kMostWaitsExamined = 65536;

// All the local processes that one cause holds up make one finding.
class Findings {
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

  // `detail` is called once for each cause.
  void Add(Cause cause, const Client* held_up, Time since,
           const std::function<std::string()>& detail) {
    const auto [at, added] = entries.try_emplace(std::move(cause), Entry{.since = since});
    if (added) at->second.detail = detail();
    at->second.since = std::min(at->second.since, since);
    if (held_up) at->second.pids.insert(held_up->process.pid);
  }

  std::map<Cause, Entry> entries;
};

void FindUnpublished(const Node& node, const Domain& domain, Findings& findings) {
  size_t examined = 0;
  for (const auto& [call, lookup] : domain.lookups) {
    if (lookup.kind == Lookup::kCheck) continue;
    for (const auto& part : lookup.open) {
      const std::string& peer = part.first;
      const Directory& directory = domain.directories.at(peer);
      for (QueueKey key : part.second.missing) {
        if (++examined > kMostWaitsExamined) {
          return findings.Add({"more-waits", node.settings.node}, nullptr, lookup.created, [] {
            return StrCat("only the first ", kMostWaitsExamined,
                          " awaited destinations were examined");
          });
        }
        if (directory.queues.contains(key)) continue;
        findings.Add({"unpublished", peer, key}, &domain.clients.at(lookup.client),
                     directory.awaited_since,
                     [&] { return WhyUnresolved(node, domain, peer, key); });
      }
    }
  }
}

void FindInClient(const Node& node, const Domain& domain, const Client& client,
                  Findings& findings) {
  for (const auto& entry : client.connections) {
    const std::string& peer = entry.first.node;
    if (entry.second.phase == Connection::kEstablished) continue;
    findings.Add({"pending-connect", peer}, &client, entry.second.created,
                 [&] { return WhyPending(node, domain, peer, entry.second); });
  }
  for (const auto& entry : client.ended) {
    const EndedConnection& ended = entry.second;
    if (ended.reason.code == ECANCELED || client.connections.contains(entry.first)) continue;
    findings.Add({"broken-connection", entry.first.node}, &client, ended.when,
                 [&] { return ended.reason.message; });
  }
  if (client.stream == CallId{}) {
    findings.Add({"detached-client", node.settings.node}, &client, node.now, [] {
      return "the process lives but has no stream to the daemon: it may be stopped, or have called "
             "exec";
    });
  }
  if (!domain.port.active()) {
    findings.Add({"port-down", node.settings.node}, &client, node.now,
                 [&] { return PortDown(domain.port, node.settings.node).message; });
  }
}

Findings Examine(const Node& node, const Domain& domain) {
  Findings findings;
  FindUnpublished(node, domain, findings);
  for (const auto& [id, client] : domain.clients) FindInClient(node, domain, client, findings);
  for (const auto& entry : domain.qps) {
    const Qp& qp = entry.second;
    if (qp.phase != Qp::kLive || qp.state != IBV_QPS_ERR) continue;
    findings.Add({"broken-connection", qp.sender ? qp.sender->node : node.settings.node},
                 qp.clients.empty() ? nullptr : &domain.clients.at(*qp.clients.begin()), node.now,
                 [&] { return absl::StrFormat("receive QP %d is in ERR", qp.qpn); });
  }
  for (const auto& entry : domain.directories) {
    const Outbound& out = node.links.at(entry.first).out;
    if (out.phase == Outbound::kUp) continue;
    findings.Add({"peer-down", entry.first}, nullptr, out.since,
                 [&] { return WhySilent(node, entry.first); });
  }
  return findings;
}

}  // namespace

void ExplainDomain(Node& node, const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ExplainDomainReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, filter)) {
    reply.set_domains(reply.domains() + 1);
    if (page.full()) continue;
    const Page::Position start(domain->key);
    for (const auto& [cause, entry] : Examine(node, *domain).entries) {
      if (filter.has_node() && filter.node() != cause.node) continue;
      const QueueKey key = cause.key.value_or(QueueKey());
      if (!page.Takes(start.With(cause.kind).With(cause.node).With(key.rank).With(key.index))) {
        continue;
      }
      v1::Finding& finding = *reply.add_findings();
      *finding.mutable_domain() = ToWire(domain->key);
      finding.set_kind(cause.kind);
      finding.set_node(cause.node);
      if (cause.key) *finding.mutable_key() = ToWire(key);
      finding.mutable_pids()->Add(entry.pids.begin(), entry.pids.end());
      finding.set_age_ms(AgeMs(node, entry.since));
      finding.set_detail(entry.detail);
    }
  }
  reply.set_next_page_token(page.next_token());
  node.Reply(call.id, std::move(reply));
}

}  // namespace xrcm::daemon
