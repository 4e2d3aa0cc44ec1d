#include "sim/cli/launch.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <map>
#include <random>
#include <stdexcept>

#include "sim/cli/control.h"
#include "sim/cli/posix.h"

namespace sim {

std::vector<std::string> EnterJob(const ClusterDir& dir, const Job& job) {
  const int available = CountNodes(dir);
  if (job.nodes > available) {
    throw std::runtime_error("--nodes " + std::to_string(job.nodes) +
                             ": the enclosing cluster has only " + std::to_string(available));
  }
  std::vector<std::string> nodes;
  for (int index = 0; index < (job.nodes > 0 ? job.nodes : available); ++index) {
    nodes.push_back(NodeName(index));
  }
  if (!job.domain.empty()) SetVariable("XRCM_DOMAIN", job.domain);
  SetVariable("XRCM_SIZE", std::to_string(nodes.size() * job.ranks_per_node));
  SetVariable("XRCM_NODES", Join(nodes, ","));
  return nodes;
}

void ExecRank(const ClusterDir& dir, int rank, const std::vector<std::string>& command) {
  const long nodes = std::ranges::count(Variable("XRCM_NODES"), ',') + 1;
  const int size = std::stoi(Variable("XRCM_SIZE"));
  // A spawned job may have more ranks than the first one.
  dir.EnterNode(NodeName(static_cast<int>(rank % size * nodes / size)));
  SetVariable("XRCM_RANK", std::to_string(rank));
  Exec(command);
}

int RunJob(const ClusterDir& dir, const Job& job) {
  // No launcher names this job, so it gets a fresh name, which EnterJob replaces if one was given.
  SetVariable("XRCM_DOMAIN",
              "sim." + std::to_string(getpid()) + "." + std::to_string(std::random_device()()));
  const int size = static_cast<int>(EnterJob(dir, job).size()) * job.ranks_per_node;
  signal(SIGCHLD, SIG_DFL);
  const sigset_t signals =
      BlockSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD});
  std::map<pid_t, int> ranks;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t pid = Fork([&]() -> int {
      if (rank > 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      ExecRank(dir, rank, job.command);
    });
    ranks[pid] = rank;
  }
  const auto signal_all = [&](int signal) {
    for (const auto& [pid, rank] : ranks) kill(pid, signal);
  };

  int code = 0;
  while (!ranks.empty()) {
    siginfo_t info;
    if (sigwaitinfo(&signals, &info) < 0) continue;
    // The terminal has sent its signal to the ranks already.
    if (info.si_signo != SIGCHLD && info.si_code != SI_KERNEL) signal_all(info.si_signo);
    int status = 0;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto ended = ranks.extract(pid);
      if (!ended || status == 0 || code != 0) continue;
      code = ExitCode(status);
      Say("rank " + std::to_string(ended.mapped()) + " on " +
          NodeName(ended.mapped() / job.ranks_per_node) + " " + DescribeExit(status));
      if (job.kill_on_failure) signal_all(SIGKILL);
    }
  }
  return code;
}

}  // namespace sim
