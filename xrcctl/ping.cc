// `xrcctl peer ping`, for one node or for many.
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <thread>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/daemon.h"
#include "xrcctl/output.h"
#include "xrcctl/reports.pb.h"
#include "xrcctl/selection.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;
using namespace std::chrono_literals;

// The daemon allows each user 8.
constexpr int kPingsAtOnce = 6;

// The filter's node is all the hostlists, separated by spaces.
Result<v1::Filter> ParseTargets(Invocation invocation) {
  if (auto one = ParseSelection(invocation); one.ok() && one->filter.has_node()) return one->filter;
  const std::vector<std::string> words = std::exchange(invocation.words, {});
  std::vector<std::string> hostlists;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == "rail") {
      invocation.words.insert(invocation.words.end(), {"rail", ++i < words.size() ? words[i] : ""});
    } else if (words[i].empty()) {
      return Error{kUsage, "a node's name cannot be empty"};
    } else if (words[i] != "node") {
      hostlists.push_back(words[i]);
    }
  }
  if (hostlists.empty()) return Error{kUsage, "name a node"};
  invocation.words.insert(invocation.words.end(), {"node", absl::StrJoin(hostlists, " ")});
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  return selection.filter;
}

Result<Daemon> ConnectForPing(const Invocation& invocation) {
  // The daemon's time runs out first, so that it can say at which step.
  return Daemon::Connect(invocation.socket, CallTimeout(invocation) + 5s);
}

v1::PingPeerRequest MakePingRequest(const Invocation& invocation, const std::string& node,
                                    const std::string& rail) {
  v1::PingPeerRequest request;
  request.set_node(node);
  request.set_rail(rail);
  request.set_timeout_ms(CallTimeout(invocation).count());
  return request;
}

std::string FormatMicroseconds(uint64_t microseconds) {
  return absl::StrFormat("%.1fms", static_cast<double>(microseconds) / 1000);
}

Status PingOneNode(const Invocation& invocation, const v1::Filter& target) {
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, ConnectForPing(invocation));
  XRCM_ASSIGN_OR_RETURN(const v1::PingPeerReply reply,
                        daemon.PingPeer(MakePingRequest(invocation, target.node(), target.rail())));
  std::vector<Row> rows = {{"STEP", "RESULT", "TIME", "DETAIL"}};
  for (const v1::Check& step : reply.steps()) {
    rows.push_back({step.name(), step.ok() ? "ok" : "FAILED", FormatMicroseconds(step.elapsed_us()),
                    step.detail()});
  }
  invocation.json ? PrintJson(reply) : PrintTable(rows);
  const auto failed = std::ranges::find_if_not(reply.steps(), &v1::Check::ok);
  if (failed == reply.steps().end()) return {};
  return Error{EIO, StrCat("ping ", target.node(), " failed at the step ", Quote(failed->name()))};
}

// The user's other pings, and those that have timed out on the device, count against the limit too.
void PingWhenAllowed(const Daemon& daemon, const v1::PingPeerRequest& request,
                     PingReport::Node& report) {
  const auto give_up =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(request.timeout_ms());
  Result<v1::PingPeerReply> reply = daemon.PingPeer(request);
  while (reply.code() == EAGAIN && std::chrono::steady_clock::now() < give_up) {
    std::this_thread::sleep_for(50ms);
    reply = daemon.PingPeer(request);
  }
  if (!reply.ok()) return report.set_error(reply.error().message);
  *report.mutable_steps() = reply->steps();
  report.set_ok(std::ranges::all_of(reply->steps(), &v1::Check::ok));
}

Row SummarisePing(const PingReport::Node& node) {
  if (node.steps().empty()) return {node.node(), "FAILED", "", "", node.error()};
  uint64_t microseconds = 0;
  for (const v1::Check& step : node.steps()) microseconds += step.elapsed_us();
  const v1::Check& last = *node.steps().rbegin();
  return {node.node(), node.ok() ? "ok" : "FAILED", last.name(), FormatMicroseconds(microseconds),
          last.detail()};
}

Status PingManyNodes(const Invocation& invocation, const v1::Filter& targets) {
  XRCM_ASSIGN_OR_RETURN(const std::vector<std::string> nodes, ParseNodes(targets.node()));
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, ConnectForPing(invocation));
  PingReport report;
  for (const std::string& node : nodes) report.add_nodes()->set_node(node);
  std::atomic<int> next = 0;
  const auto ping_the_rest = [&] {
    for (int i = next++; i < report.nodes_size(); i = next++) {
      PingWhenAllowed(daemon, MakePingRequest(invocation, nodes[i], targets.rail()),
                      *report.mutable_nodes(i));
    }
  };
  std::vector<std::jthread> threads(kPingsAtOnce);
  for (std::jthread& thread : threads) thread = std::jthread(ping_the_rest);
  threads.clear();

  std::vector<Row> rows = {{"NODE", "RESULT", "STEP", "TIME", "DETAIL"}};
  std::vector<std::string> failed;
  for (const PingReport::Node& node : report.nodes()) {
    rows.push_back(SummarisePing(node));
    if (!node.ok()) failed.push_back(node.node());
  }
  invocation.json ? PrintJson(report) : PrintTable(rows);
  if (failed.empty()) return {};
  return Error{EIO, StrCat("ping failed for ", failed.size(), " of ", Count(nodes.size(), "node"),
                           ": ", Abridge(failed))};
}

}  // namespace

Status PeerPing(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const v1::Filter targets, ParseTargets(invocation));
  // The output's form follows from how the nodes are written, so that a script can rely on it.
  const bool is_list = targets.node().find_first_of("[], \t\n") != std::string::npos;
  return is_list ? PingManyNodes(invocation, targets) : PingOneNode(invocation, targets);
}

}  // namespace xrcm::ctl
