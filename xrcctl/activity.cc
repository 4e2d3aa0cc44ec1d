#include "xrcctl/activity.h"

#include <cerrno>
#include <utility>

#include "base/proc/process_facts.h"
#include "base/try.h"

namespace xrcm::ctl {
namespace {

constexpr uint64_t kShortestWaitMs = 1000;
constexpr int kNodesPerFetch = 32;

void AddAwaitedNodes(const v1::NodeActivity& activity, std::set<std::string>& nodes) {
  for (const v1::Activity& client : activity.clients()) {
    if (IsWaiting(client) && !client.oldest().node().empty()) nodes.insert(client.oldest().node());
  }
}

// Moves nodes that are not surveyed yet into the request, until that is full.
void TakeNodes(std::set<std::string>& nodes, Survey& survey, v1::FetchActivityRequest& request) {
  while (!nodes.empty() && request.nodes_size() < kNodesPerFetch) {
    std::string node = std::move(nodes.extract(nodes.begin()).value());
    if (survey.try_emplace(node).second) request.add_nodes(std::move(node));
  }
}

Result<v1::FetchActivityReply> FetchBefore(const Daemon& daemon,
                                           const v1::FetchActivityRequest& request,
                                           std::chrono::steady_clock::time_point deadline) {
  if (std::chrono::steady_clock::now() < deadline) return daemon.FetchActivity(request);
  return Error{ETIMEDOUT, "there was no time left to ask that node; raise --timeout"};
}

}  // namespace

bool IsStopped(const v1::Activity& client) {
  return client.state() == "stopped" || client.state() == "traced";
}

bool IsWaiting(const v1::Activity& client) { return client.oldest().age_ms() >= kShortestWaitMs; }

Result<v1::ListActivityReply> ReadLocalActivity(const Daemon& daemon, const Selection& selection) {
  XRCM_ASSIGN_OR_RETURN(v1::ListActivityReply reply, daemon.ListActivity(selection.filter));
  selection.KeepMatches(*reply.mutable_clients());
  // With `hidepid`, /proc hides a process from the daemon but not from its own user or from root.
  if (reply.pid_namespace() == 0 || reply.pid_namespace() != ReadOwnPidNamespace()) return reply;
  for (v1::Activity& client : *reply.mutable_clients()) {
    if (client.state().empty()) client.set_state(ReadProcessState(client.pid()));
  }
  return reply;
}

Survey SurveyDomain(const Daemon& daemon, const v1::DomainKey& domain,
                    const v1::NodeActivity& local, std::set<std::string> neighbours,
                    std::chrono::steady_clock::time_point deadline) {
  Survey survey = {{local.node(), local}};
  std::set<std::string> awaited;
  AddAwaitedNodes(local, awaited);
  while (true) {
    v1::FetchActivityRequest request;
    *request.mutable_domain() = domain;
    TakeNodes(awaited, survey, request);
    TakeNodes(neighbours, survey, request);
    if (request.nodes().empty()) return survey;

    Result<v1::FetchActivityReply> reply = FetchBefore(daemon, request, deadline);
    if (!reply.ok()) {
      for (const std::string& node : request.nodes()) {
        survey[node].mutable_error()->set_code(reply.code());
        survey[node].mutable_error()->set_message(reply.error().message);
      }
      continue;
    }
    for (v1::NodeActivity& activity : *reply->mutable_nodes()) {
      AddAwaitedNodes(activity, awaited);
      survey[activity.node()].Swap(&activity);
    }
  }
}

}  // namespace xrcm::ctl
