// `xrcctl node check`: the daemon's own checks, after one of whether it answers at all.
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cerrno>

#include "base/try.h"
#include "xrcctl/daemon.h"
#include "xrcctl/output.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;

Result<v1::CheckNodeReply> RunChecks(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(const v1::NodeStatus status, daemon.GetStatus());
  XRCM_ASSIGN_OR_RETURN(const v1::CheckNodeReply checks, daemon.CheckNode());
  v1::CheckNodeReply all;
  v1::Check& answered = *all.add_checks();
  answered.set_name("daemon");
  answered.set_ok(true);
  answered.set_detail(StrCat("xrcmd ", status.version(), " on ", status.node(), ", up ",
                             FormatAge(status.uptime_ms()), status.draining() ? ", draining" : ""));
  all.MergeFrom(checks);
  return all;
}

}  // namespace

Status NodeCheck(const Invocation& invocation) {
  v1::CheckNodeReply reply;
  if (auto ran = RunChecks(invocation); ran.ok()) {
    reply = *ran;
  } else {
    v1::Check& silent = *reply.add_checks();
    silent.set_name("daemon");
    silent.set_detail(ran.error().message);
  }
  std::vector<Row> rows = {{"CHECK", "RESULT", "DETAIL"}};
  for (const v1::Check& check : reply.checks()) {
    rows.push_back({check.name(), check.ok() ? "ok" : "FAILED", check.detail()});
  }
  invocation.json ? PrintJson(reply) : PrintTable(rows);
  // One line, to serve as the reason with which Slurm drains the node.
  const auto failed = std::ranges::find_if_not(reply.checks(), &v1::Check::ok);
  if (failed == reply.checks().end()) return {};
  return Error{EIO, failed->name() + ": " + failed->detail()};
}

}  // namespace xrcm::ctl
