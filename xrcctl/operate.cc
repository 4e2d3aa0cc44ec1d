// The verbs that change the node, and `node show`, whose report they share.
#include <absl/strings/str_cat.h>

#include <cerrno>
#include <iostream>
#include <thread>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/daemon.h"
#include "xrcctl/output.h"
#include "xrcctl/selection.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

void PrintStatus(const v1::NodeStatus& status) {
  PrintTable(
      {{"node", status.node()},
       {"state", status.draining() ? "draining" : "serving"},
       {"version", status.version()},
       {"pid", StrCat(status.pid())},
       {"uptime", FormatAge(status.uptime_ms())},
       {"restartable", status.restartable() ? "yes" : "no: a restart loses every domain"},
       {"tls", status.tls() ? "yes" : "no"},
       {"peers", StrCat(status.peers_up(), " up, ", status.peers_configured(), " configured")},
       {"domains", StrCat(status.domains())},
       {"clients", StrCat(status.clients())},
       {"queues", StrCat(status.queues())},
       {"receive QPs", StrCat(status.receive_qps())},
       {"connections", StrCat(status.connections())},
       {"waiting requests", StrCat(status.waiting_requests())}});
}

void PrintState(const v1::NodeStatus& status, bool json) {
  if (json) return PrintJson(status);
  std::cout << Printable(status.node()) << (status.draining() ? " refuses" : " accepts")
            << " new domains, and has " << Count(status.domains(), "domain") << ".\n";
}

Result<v1::NodeStatus> SetDraining(const Invocation& invocation, bool draining) {
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  return daemon.SetDraining(draining);
}

Result<v1::NodeStatus> AskAnew(const std::string& socket) {
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(socket, 10s));
  return daemon.GetStatus();
}

// Connects for each question, so that the wait outlasts a restart of the daemon.
Result<v1::NodeStatus> WaitUntilEmpty(const Invocation& invocation, v1::NodeStatus status) {
  constexpr auto kLongestRestart = 30s;
  const auto start = Clock::now();
  for (auto answered = start; status.domains() != 0;) {
    if (!status.draining()) return Error{ECANCELED, "the node was resumed before it was empty"};
    if (invocation.timeout != 0 && Clock::now() - start >= CallTimeout(invocation)) {
      return Error{ETIMEDOUT, StrCat("the node still has ", Count(status.domains(), "domain"),
                                     " after ", invocation.timeout, " s, and goes on draining")};
    }
    std::this_thread::sleep_for(200ms);
    if (auto latest = AskAnew(invocation.socket); latest.ok()) {
      status = *latest;
      answered = Clock::now();
    } else if (Clock::now() - answered > kLongestRestart) {
      return latest;
    }
  }
  return status;
}

std::string DescribeDomain(const v1::DomainKey& domain) {
  return StrCat(Quote(domain.name()), " of uid ", domain.uid(), " on rail ",
                Printable(domain.rail()));
}

Result<v1::DestroyDomainReply> DestroyByPrefix(const Daemon& daemon, const Selection& selection) {
  XRCM_ASSIGN_OR_RETURN(const auto listed, daemon.ListDomains(selection.filter));
  v1::DestroyDomainReply all;
  for (const v1::DomainInfo& domain : listed.domains()) {
    if (!selection.Matches(domain)) continue;
    v1::Filter exact = selection.filter;
    exact.set_domain(domain.domain().name());
    exact.set_uid(domain.domain().uid());
    exact.set_rail(domain.domain().rail());
    XRCM_ASSIGN_OR_RETURN(const auto reply, daemon.DestroyDomain(exact));
    all.MergeFrom(reply);
  }
  return all;
}

}  // namespace

Status NodeShow(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(const v1::NodeStatus status, daemon.GetStatus(selection.filter));
  invocation.json ? PrintJson(status) : PrintStatus(status);
  return {};
}

Status NodeDrain(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(v1::NodeStatus status, SetDraining(invocation, true));
  if (invocation.wait && status.domains() != 0) {
    std::cerr << "xrcctl: waiting for " << Count(status.domains(), "domain") << " to end\n";
    XRCM_ASSIGN_OR_RETURN(status, WaitUntilEmpty(invocation, status));
  }
  PrintState(status, invocation.json);
  return {};
}

Status NodeResume(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const v1::NodeStatus status, SetDraining(invocation, false));
  PrintState(status, invocation.json);
  return {};
}

Status DomainDestroy(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  if (!selection.filter.has_domain() && !selection.filter.has_job() && selection.prefix.empty()) {
    return Error{kUsage, "name a domain, or give a prefix or a job"};
  }
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(const auto reply, selection.prefix.empty()
                                              ? daemon.DestroyDomain(selection.filter)
                                              : DestroyByPrefix(daemon, selection));
  if (invocation.json) {
    PrintJson(reply);
    return {};
  }
  if (reply.destroyed().empty() && reply.kept().empty())
    std::cout << "No such domain; nothing to do.\n";
  for (const v1::DomainKey& domain : reply.destroyed()) {
    std::cout << "Destroyed " << DescribeDomain(domain) << ".\n";
  }
  for (const v1::DomainKey& domain : reply.kept()) {
    std::cout << "Ended the clients of job " << selection.filter.job() << " in "
              << DescribeDomain(domain) << ", which has others.\n";
  }
  return {};
}

Status PeerEvict(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  if (!selection.filter.has_node()) return Error{kUsage, "name a node"};
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(const v1::EvictPeerReply reply, daemon.EvictPeer(selection.filter.node()));
  if (invocation.json) {
    PrintJson(reply);
    return {};
  }
  std::cout << "Released " << Count(reply.connections(), "connection") << " to "
            << Printable(selection.filter.node()) << " and "
            << Count(reply.receive_qps(), "receive QP") << " for it.\n";
  return {};
}

}  // namespace xrcm::ctl
