// `xrcctl domain why`: the daemon's findings, and those that follow from the clients' activity.
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <map>
#include <set>
#include <tuple>

#include "base/try.h"
#include "proto/constants.h"
#include "xrcctl/cells.h"
#include "xrcctl/wait_graph.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;
using Findings = google::protobuf::RepeatedPtrField<v1::Finding>;

// Of each kind in each domain. The other processes share a row for each node.
constexpr int kProcessesWithOwnRow = 16;
constexpr int kRowsOfOneKind = 32;

// One row of the table, for one finding or for several of one kind on one node.
class FindingRow {
 public:
  explicit FindingRow(const v1::Finding& first) : first_(first) {}

  void Add(const v1::Finding& finding) {
    // An assigned rank says nothing to a user, and the detail has it.
    if (finding.has_key() && finding.key().rank() < protocol::kFirstAssignedRank) {
      ranks_.insert(finding.key().rank());
    }
    if (finding.process().has_mpi_rank()) ranks_.insert(finding.process().mpi_rank());
    pids_.insert(finding.pids().begin(), finding.pids().end());
    nodes_.insert(finding.node());
    age_ms_ = std::max(age_ms_, finding.age_ms());
    alike_ &= finding.detail() == first_.detail();
    ++count_;
  }

  Row ToCells() const {
    std::vector<std::string> pids;
    pids.reserve(pids_.size());
    for (const uint32_t pid : pids_) pids.push_back(StrCat(pid));
    return InDomain(
        first_.domain(),
        {first_.kind(), Abridge({nodes_.begin(), nodes_.end()}), FormatRanges(ranks_),
         FormatAge(age_ms_), Abridge(pids),
         alike_ ? first_.detail() : StrCat(first_.detail(), "; and ", count_ - 1, " more")});
  }

 private:
  const v1::Finding& first_;
  std::set<uint32_t> ranks_;
  std::set<uint32_t> pids_;
  std::set<std::string> nodes_;
  uint64_t age_ms_ = 0;
  size_t count_ = 0;
  bool alike_ = true;
};

// A node that is missing from a job makes a finding for each of its ranks, and they share a row.
// Findings about processes get a row each, until there are too many to read.
void PrintFindings(const Findings& findings) {
  std::vector<FindingRow> merged;
  int rows_of_kind = 0;
  const v1::Finding* previous = nullptr;
  for (const v1::Finding& finding : findings) {
    const bool same_kind = previous != nullptr && previous->kind() == finding.kind() &&
                           InDomain(previous->domain(), {}) == InDomain(finding.domain(), {});
    if (!same_kind) rows_of_kind = 0;
    const bool same_node = same_kind && previous->node() == finding.node();
    const bool joins = finding.has_process()
                           ? rows_of_kind > (same_node ? kProcessesWithOwnRow : kRowsOfOneKind)
                           : same_node;
    if (!joins) {
      merged.emplace_back(finding);
      ++rows_of_kind;
    }
    merged.back().Add(finding);
    previous = &finding;
  }
  std::vector<Row> rows = {Split("DOMAIN UID RAIL FINDING NODE RANKS AGE PIDS DETAIL")};
  for (const FindingRow& row : merged) rows.push_back(row.ToCells());
  PrintTable(rows);
}

// A stopped process on one of these nodes may hold up the job without being waited for by name.
Result<std::set<std::string>> ListNeighbours(const Daemon& daemon, const Selection& selection) {
  XRCM_ASSIGN_OR_RETURN(const v1::ListPeersReply reply, daemon.ListPeers(selection.filter));
  std::set<std::string> nodes;
  for (const v1::PeerInfo& peer : reply.peers()) {
    if (peer.state() == "up" && peer.connections() + peer.receive_qps() != 0)
      nodes.insert(peer.node());
  }
  return nodes;
}

Result<Findings> ExplainActivity(const Invocation& invocation, const Daemon& daemon,
                                 const Selection& selection) {
  const auto deadline = std::chrono::steady_clock::now() + CallTimeout(invocation);
  // A job's rank may wait for a process of another job in the same domain.
  Selection any_job = selection;
  any_job.filter.clear_job();
  const Result<v1::ListActivityReply> local = ReadLocalActivity(daemon, any_job);
  if (local.code() == ENOSYS) return Findings();  // The daemon is of release 0.1.0.
  if (!local.ok()) return local.error();
  XRCM_ASSIGN_OR_RETURN(const v1::NodeStatus status, daemon.GetStatus());
  XRCM_ASSIGN_OR_RETURN(const std::set<std::string> neighbours, ListNeighbours(daemon, selection));

  std::map<Row, v1::NodeActivity> by_domain;
  for (const v1::Activity& client : local->clients()) {
    *by_domain[InDomain(client.domain(), {})].add_clients() = client;
  }
  Findings findings;
  for (auto& [name, here] : by_domain) {
    std::set<uint32_t> jobs;
    for (const v1::Activity& client : here.clients()) {
      if (!selection.filter.has_job() || selection.filter.job() == client.job())
        jobs.insert(client.job());
    }
    if (jobs.empty()) continue;
    here.set_node(status.node());
    const v1::DomainKey& domain = here.clients(0).domain();
    const Survey survey = SurveyDomain(daemon, domain, here, neighbours, deadline);
    for (v1::Finding& finding : WaitGraph(survey, status.node(), jobs).ListFindings()) {
      *finding.mutable_domain() = domain;
      findings.Add(std::move(finding));
    }
  }
  return findings;
}

// A process has a domain of the same name on each rail, and is stopped in them all.
void DropRepeatedStops(Findings& findings) {
  std::set<std::tuple<std::string, std::string, uint32_t>> seen;
  const auto subject = [](const v1::Finding& finding) {
    return std::tuple(finding.domain().name(), finding.node(), finding.process().pid());
  };
  const auto has_counters = [](const v1::Finding& finding) {
    return finding.process().has_traffic();
  };
  for (const v1::Finding& finding : findings) {
    if (finding.kind() == "stopped" && has_counters(finding)) seen.insert(subject(finding));
  }
  const auto repeated = [&](const v1::Finding& finding) {
    return finding.kind() == "stopped" && !has_counters(finding) && finding.pids().empty() &&
           !seen.insert(subject(finding)).second;
  };
  findings.erase(std::remove_if(findings.begin(), findings.end(), repeated), findings.end());
}

}  // namespace

Status DomainWhy(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(auto reply, daemon.ExplainDomain(selection.filter));
  selection.KeepMatches(*reply.mutable_findings());
  if (!selection.prefix.empty()) {
    XRCM_ASSIGN_OR_RETURN(auto matching, daemon.ListDomains(selection.filter));
    selection.KeepMatches(*matching.mutable_domains());
    reply.set_domains(matching.domains_size());
  }
  XRCM_ASSIGN_OR_RETURN(Findings of_processes, ExplainActivity(invocation, daemon, selection));
  DropRepeatedStops(of_processes);
  reply.mutable_findings()->MergeFrom(of_processes);

  const bool nothing = reply.domains() == 0 && reply.findings().empty();
  const bool named =
      selection.filter.has_domain() || selection.filter.has_job() || !selection.prefix.empty();
  if (invocation.json) {
    PrintJson(reply);
  } else if (!reply.findings().empty()) {
    PrintFindings(reply.findings());
  } else if (!nothing) {
    std::cout << "Nothing waits and nothing is broken in " << Count(reply.domains(), "domain")
              << " on this node.\n";
  } else if (!named) {
    std::cout << "No domain on this node.\n";
  }
  if (nothing && named) {
    return Error{ENOENT,
                 "no such domain on this node: no process of the job has opened it here, or "
                 "all have ended. `xrcctl domain show` lists those that you can see"};
  }
  return {};
}

}  // namespace xrcm::ctl
