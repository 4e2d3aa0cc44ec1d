#include "xrcctl/wait_graph.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <tuple>

#include "xrcctl/cells.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;

// A rank's time of last activity is exact to about a second.
constexpr uint64_t kShortestIdleMs = 2000;
constexpr int kCycleMembersNamed = 8;

const char* DescribeOperation(const std::string& operation) {
  if (operation == "receive") return "to receive from";
  if (operation == "send") return "to send to";
  if (operation == "read") return "to read from";
  return operation == "write" ? "to write to" : "for an atomic at";
}

// Completes a sentence about a process that is not known to be stopped.
std::string DescribeIdleness(const v1::Activity& client) {
  std::string text;
  if (client.idle_ms() >= kShortestIdleMs) {
    text = StrCat("; it has not called xrcm for ", FormatAge(client.idle_ms()));
  } else if (client.has_idle_ms()) {
    return "";
  }
  if (!client.state().empty())
    return StrCat(text, text.empty() ? "; it is " : ", and is ", client.state());
  return StrCat(text, "; it may be stopped, which only `xrcctl domain why` on its node can see");
}

}  // namespace

WaitGraph::WaitGraph(const Survey& survey, std::string here, std::set<uint32_t> jobs)
    : survey_(survey), here_(std::move(here)), jobs_(std::move(jobs)) {
  for (const auto& [node, activity] : survey_) AddProcesses(node, activity);
  for (auto& [key, process] : processes_) {
    const v1::Wait& wait = process.client->oldest();
    const auto peer = by_queue_rank_.find({wait.node(), wait.queue_rank()});
    if (process.waits() && peer != by_queue_rank_.end()) process.awaited = peer->second;
  }
  for (auto& [key, process] : processes_) {
    if (process.node == here_ && jobs_.contains(process.client->job()) && process.waits()) {
      FollowWaits(process);
    }
  }
}

void WaitGraph::AddProcesses(const std::string& node, const v1::NodeActivity& activity) {
  const auto weight = [](const v1::Activity& client) {
    return std::tuple(client.oldest().age_ms(), client.has_traffic());
  };
  for (const v1::Activity& client : activity.clients()) {
    Process& process = processes_[{node, client.pid()}];
    process.node = node;
    if (!process.client || weight(client) > weight(*process.client)) process.client = &client;
    for (const uint32_t rank : client.queue_ranks()) by_queue_rank_[{node, rank}] = &process;
  }
}

void WaitGraph::FollowWaits(Process& start) {
  const uint32_t pid = start.client->pid();
  for (Process* process = &start; process->held_up.insert(pid).second;) {
    Process* next = process->awaited;
    if (!next) return;
    next->awaited_ms = std::max(next->awaited_ms, process->client->oldest().age_ms());
    // The first walk that enters a cycle goes all round it, and later ones add nothing new.
    if (next->held_up.contains(pid) && next->held_up.size() == 1) next->starts_cycle = true;
    process = next;
  }
}

std::vector<v1::Finding> WaitGraph::ListFindings() const {
  std::vector<v1::Finding> findings, waits;
  for (const auto& [key, process] : processes_) {
    AddCause(process, findings);
    if (process.waits() && !process.held_up.empty()) waits.push_back(ExplainWait(process));
  }
  std::ranges::stable_sort(findings, {}, [](const v1::Finding& finding) {
    return std::tuple(finding.kind() != "stopped", finding.kind(), finding.node());
  });
  std::ranges::stable_sort(waits, {}, [this](const v1::Finding& finding) {
    return std::tuple(finding.node() != here_, finding.node(), finding.process().mpi_rank());
  });
  findings.insert(findings.end(), waits.begin(), waits.end());
  return findings;
}

void WaitGraph::AddCause(const Process& process, std::vector<v1::Finding>& findings) const {
  const v1::Activity& client = *process.client;
  const bool reached = !process.held_up.empty();
  if (IsStopped(client) && (reached || jobs_.contains(client.job()))) {
    v1::Finding& finding =
        findings.emplace_back(StartFinding("stopped", process, client.idle_ms()));
    finding.set_detail(StrCat(NameProcess(process), " is stopped",
                              client.state() == "traced" ? " in a debugger" : " by a signal"));
  } else if (process.starts_cycle) {
    findings.push_back(ExplainCycle(process));
  } else if (reached && !process.waits()) {
    v1::Finding& finding =
        findings.emplace_back(StartFinding("awaited", process, process.awaited_ms));
    finding.set_detail(
        StrCat(NameProcess(process), " is waited for, and ",
               client.has_traffic() ? "itself waits for nothing" : "keeps no counters",
               DescribeIdleness(client)));
  } else if (reached && !process.awaited && !client.oldest().node().empty()) {
    findings.push_back(ExplainMissingPeer(process));
  }
}

v1::Finding WaitGraph::ExplainMissingPeer(const Process& waiter) const {
  const v1::Wait& wait = waiter.client->oldest();
  const v1::NodeActivity& there = survey_.at(wait.node());
  const bool unknown = there.has_error() || there.incomplete();
  v1::Finding finding = StartFinding(unknown ? "no-answer" : "gone", waiter, wait.age_ms());
  finding.clear_process();
  finding.set_node(wait.node());
  if (there.has_error()) {
    finding.set_detail(there.error().message());
  } else if (there.incomplete()) {
    finding.set_detail(
        StrCat(wait.node(), " has too many clients to list; run `xrcctl domain why` there"));
  } else {
    finding.set_detail(StrCat("the process on ", wait.node(), " that ", NameProcess(waiter),
                              " waits for has ended, or has no queue there"));
  }
  return finding;
}

v1::Finding WaitGraph::ExplainCycle(const Process& start) {
  std::string members = NameProcess(start);
  uint64_t age_ms = start.client->oldest().age_ms();
  int count = 1;
  for (const Process* next = start.awaited; next != &start; next = next->awaited) {
    age_ms = std::min(age_ms, next->client->oldest().age_ms());
    if (++count <= kCycleMembersNamed) absl::StrAppend(&members, " -> ", NameProcess(*next));
  }
  if (count > kCycleMembersNamed)
    absl::StrAppend(&members, " -> ", count - kCycleMembersNamed, " more");
  v1::Finding finding = StartFinding("wait-cycle", start, age_ms);
  finding.set_detail(StrCat("each waits for the next, and the last for the first: ", members));
  return finding;
}

v1::Finding WaitGraph::ExplainWait(const Process& waiter) {
  const v1::Wait& wait = waiter.client->oldest();
  v1::Finding finding = StartFinding("waiting", waiter, wait.age_ms());
  std::string peer = wait.node().empty() ? "any rank" : StrCat("a process on ", wait.node());
  if (waiter.awaited) {
    *finding.mutable_awaited() = *waiter.awaited->client;
    peer = NameProcess(*waiter.awaited);
  }
  const bool idle = waiter.client->idle_ms() >= kShortestIdleMs;
  finding.set_detail(StrCat(NameProcess(waiter), " waits ", DescribeOperation(wait.operation()),
                            " ", peer, idle ? DescribeIdleness(*waiter.client) : ""));
  return finding;
}

v1::Finding WaitGraph::StartFinding(const char* kind, const Process& process, uint64_t age_ms) {
  v1::Finding finding;
  finding.set_kind(kind);
  finding.set_node(process.node);
  finding.mutable_pids()->Add(process.held_up.begin(), process.held_up.end());
  finding.set_age_ms(age_ms);
  *finding.mutable_process() = *process.client;
  return finding;
}

std::string WaitGraph::NameProcess(const Process& process) {
  const v1::Activity& client = *process.client;
  const std::string where = StrCat("pid ", client.pid(), " on ", process.node);
  return client.has_mpi_rank() ? StrCat("rank ", client.mpi_rank(), " (", where, ")") : where;
}

}  // namespace xrcm::ctl
