#include "xrcctl/commands.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <cctype>
#include <iostream>
#include <utility>

#include "xrcctl/output.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

constexpr Command kCommands[] = {
    {.object = "node",
     .verb = "show",
     .run = NodeShow,
     .synopsis = "[FILTER...]",
     .summary = "the daemon's state and totals",
     .examples = "node show\nnode show job 4711",
     .filters = "job"},
    {.object = "node",
     .verb = "check",
     .run = NodeCheck,
     .summary = "test the daemon, XRC, ports, memlock and certificate",
     .details =
         "Exits with 1 if any check fails, and gives the first as one line on standard error.",
     .examples = "node check"},
    {.object = "node",
     .verb = "drain",
     .run = NodeDrain,
     .synopsis = "[--wait]",
     .summary = "refuse new domains, and serve running jobs",
     .details = "--wait returns when the last domain has ended, or fails after --timeout.",
     .examples = "node drain --wait --timeout 3600",
     .options = "wait"},
    {.object = "node",
     .verb = "resume",
     .run = NodeResume,
     .summary = "accept new domains again",
     .examples = "node resume"},
    {.object = "device",
     .verb = "show",
     .run = DeviceShow,
     .synopsis = "[RAIL] [FILTER...]",
     .summary = "each rail's device, port, address and QP count",
     .examples = "device show",
     .filters = "job rail",
     .operand = "rail"},
    {.object = "domain",
     .verb = "show",
     .run = DomainShow,
     .synopsis = "[NAME] [FILTER...]",
     .summary = "the domains on this node",
     .examples = "domain show\ndomain show uid 1000\ndomain show job 4711",
     .filters = "domain prefix job uid rail",
     .operand = "domain"},
    {.object = "domain",
     .verb = "why",
     .run = DomainWhy,
     .synopsis = "[NAME] [FILTER...]",
     .summary = "what a job waits for, and what is broken in it",
     .details =
         "Says who waits for whom, also on other nodes, and names stopped processes, ranks that\n"
         "are not published, pending connects, broken connections, and peers and ports that are\n"
         "down.",
     .examples = "domain why\ndomain why myjob\ndomain why job 4711",
     .filters = "domain prefix job uid rail",
     .operand = "domain"},
    {.object = "domain",
     .verb = "destroy",
     .run = DomainDestroy,
     .synopsis = "NAME [FILTER...]",
     .summary = "end a domain with all its clients and receive QPs",
     .details =
         "An unknown name is no error. Without uid, it ends every user's domain of that name.\n"
         "prefix or job can stand in for NAME. With job, other jobs' clients stay, and so does\n"
         "their domain. No process is killed.",
     .examples = "domain destroy myjob uid 1000\ndomain destroy prefix myjob. uid 1000\n"
                 "domain destroy job 4711",
     .filters = "domain prefix job uid rail",
     .operand = "domain"},
    {.object = "client",
     .verb = "show",
     .run = ClientShow,
     .synopsis = "[FILTER...]",
     .summary = "the processes that have a domain open",
     .examples = "client show domain myjob\nclient show job 4711 rank 3",
     .filters = "domain prefix job uid rail pid rank"},
    {.object = "queue",
     .verb = "show",
     .run = QueueShow,
     .synopsis = "[FILTER...]",
     .summary = "the queues on this node, with their ranks and SRQ numbers",
     .examples = "queue show domain myjob rank 42",
     .filters = "domain prefix job uid rail pid rank"},
    {.object = "qp",
     .verb = "show",
     .run = QpShow,
     .synopsis = "[FILTER...]",
     .summary = "the receive QPs on this node, and who holds each",
     .details =
         "A holder is pid:PID, or node:NODE/CLIENT/ENDPOINT for a connection from that node.",
     .examples = "qp show domain myjob node n1\nqp show state ERR --json",
     .filters = "domain prefix job uid rail node pid rank qpn state"},
    {.object = "connection",
     .verb = "show",
     .run = ConnectionShow,
     .synopsis = "[FILTER...]",
     .summary = "the connections that this node's endpoints have made",
     .details = "Those that come in are under `xrcctl qp show`.",
     .examples = "connection show node n1\nconnection show state connecting",
     .filters = "domain prefix job uid rail node pid rank state"},
    {.object = "peer",
     .verb = "show",
     .run = PeerShow,
     .synopsis = "[NODE] [FILTER...]",
     .summary = "the other nodes, and the control stream to each",
     .examples = "peer show\npeer show state down",
     .filters = "node job state",
     .operand = "node"},
    {.object = "peer",
     .verb = "ping",
     .run = PeerPing,
     .synopsis = "HOSTLIST... [rail RAIL]",
     .summary = "try the control network, then the fabric",
     .details =
         "Shows each step up to the first that fails, and then exits with 1. For several nodes\n"
         "it shows the last step of each.",
     .examples = "peer ping n1\npeer ping 'n[0-1]'",
     .filters = "node rail",
     .operand = "node"},
    {.object = "peer",
     .verb = "evict",
     .run = PeerEvict,
     .synopsis = "NODE",
     .summary = "release every connection to and from a dead node",
     .details =
         "Silence never releases a connection, so this is for a node that will not come back.",
     .examples = "peer evict n1",
     .filters = "node",
     .operand = "node"},
    {.object = "top",
     .run = Top,
     .synopsis = "[FILTER...] [--count N] [--interval SECONDS]",
     .summary = "jobs and peers by trouble and traffic, live",
     .details =
         "Reports every 2 s until it is interrupted. Into a pipe it appends each report, and\n"
         "with --json each is one line.",
     .examples = "top --count 1\ntop job 4711 --interval 0.5 --count 2 --json",
     .filters = "domain job uid rail",
     .options = "count interval"},
    {.object = "cert",
     .verb = "init",
     .run = CertInit,
     .synopsis = "--dir DIR [--days N]",
     .summary = "make the cluster's certificate authority",
     .details = "Writes DIR/ca.crt and DIR/ca.key, valid for 7300 days. It never replaces them.\n"
                "Keep ca.key off the compute nodes.",
     .examples = "cert init --dir ca",
     .options = "dir days"},
    {.object = "cert",
     .verb = "issue",
     .run = CertIssue,
     .synopsis = "--dir DIR [--out DIR] [--days N] [--owner USER] HOSTLIST...",
     .summary = "make or renew nodes' certificates",
     .details =
         "Writes NODE.crt and NODE.key, valid for 1825 days, beside the authority in --dir, or\n"
         "into --out with a copy of ca.crt. --owner gives the keys to the daemon's user.",
     .examples = "cert issue --dir ca --out tls 'n[001-500],gpu[1-4]'",
     .options = "dir out days owner"},
};

std::string NameOf(const Command& command) {
  return std::string(command.object) + (command.verb.empty() ? "" : " ") +
         std::string(command.verb);
}

std::string Indent(std::string_view lines, const std::string& lead) {
  return lead + absl::StrReplaceAll(std::string(lines), {{"\n", "\n" + lead}}) + "\n";
}

}  // namespace

std::span<const Command> Commands() { return kCommands; }

void PrintOverview() {
  std::cout
      << "Usage: xrcctl [OPTION...] OBJECT [VERB] [FILTER...]\n\n"
         "Inspects and controls this node's xrcmd. VERB defaults to show. A FILTER is a key and\n"
         "a value, such as `domain myjob`; `xrcctl OBJECT help` lists them.\n\nCommands:\n";
  std::vector<Row> rows;
  for (const Command& command : kCommands) {
    rows.push_back({"  " + NameOf(command), std::string(command.summary)});
  }
  PrintTable(rows);
  std::cout << R"(
Options:
  -j, --json             print JSON
  -s, --socket PATH      the daemon's socket ($XRCM_SOCKET, else /run/xrcm/xrcmd.sock)
  -t, --timeout SECONDS  how long to wait for the daemon (10)
  -h, --help             this help, or that of an object or a verb
  -V, --version          the release

Examples:
  xrcctl node check
  xrcctl top
  xrcctl domain why job 4711
  xrcctl qp show domain myjob node n1
  xrcctl peer ping n1

Exit status: 0, 1 if the command failed, 2 for a mistake in the command line.
)";
}

void PrintHelp(std::string_view object, std::string_view verb) {
  const char* gap = "";
  for (const Command& command : kCommands) {
    if (command.object != object || (!verb.empty() && command.verb != verb)) continue;
    std::cout << std::exchange(gap, "\n") << "Usage: xrcctl " << NameOf(command)
              << (command.synopsis.empty() ? "" : " ") << command.synopsis << '\n';
    std::string summary = std::string(command.summary) + ".";
    summary[0] = static_cast<char>(std::toupper(summary[0]));
    std::cout << Indent(summary, "  ");
    if (!command.details.empty()) std::cout << Indent(command.details, "  ");
    if (command.synopsis.find("FILTER") != std::string_view::npos) {
      std::cout << "  Filters: " << absl::StrJoin(Split(command.filters), ", ") << '\n';
    }
    std::cout << "  Examples:\n" << Indent(command.examples, "    xrcctl ");
  }
}

}  // namespace xrcm::ctl
