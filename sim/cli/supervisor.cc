#include "sim/cli/supervisor.h"

#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <optional>

#include "sim/cli/cluster.h"
#include "sim/cli/control.h"
#include "sim/cli/event_loop.h"

namespace sim {
namespace {

using Body = std::function<int(const ClusterDir&)>;

void RaiseDescriptorLimit() {
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void RemoveTraces(const ClusterDir& dir) {
  KillProcessesWith({std::string(softhca::kSocketVariable) + "=" + dir.fabric()});
  std::error_code ignored;
  std::filesystem::remove_all(dir.path(), ignored);
}

int Supervise(const ClusterDir& dir, const ClusterOptions& options, const Body& body,
              const Fd& caller) {
  EventLoop loop;
  // Orphans come here instead of to init, so that none outlives the cluster.
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  // The body is forked first and held back, so that it inherits nothing of the cluster.
  int ends[2];
  Check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "socketpair");
  Fd gate(ends[0]), gate_keeper(ends[1]);
  const pid_t body_pid = Fork([&] {
    gate_keeper.Close();
    char byte;
    if (read(gate.get(), &byte, 1) != 1) return 1;
    dir.Enter();
    return body(dir);
  });
  gate.Close();
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, 0);
  umask(022);
  RaiseDescriptorLimit();

  std::optional<int> code;
  loop.OnExit(body_pid, [&](int wait_status) { code = code.value_or(ExitCode(wait_status)); });
  const auto orphaned =
      loop.Watch(caller.get(), EPOLLIN | EPOLLONESHOT, [&] { code = 128 + SIGKILL; });

  BlockSignals({SIGPIPE, SIGTTOU});
  const sigset_t forwarded = BlockSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2});
  const Fd signals(Check(signalfd(-1, &forwarded, SFD_CLOEXEC), "signalfd"));
  const auto forwarder = loop.Watch(signals.get(), EPOLLIN, [&] {
    signalfd_siginfo info;
    if (read(signals.get(), &info, sizeof(info)) > 0 && !code) {
      kill(body_pid, static_cast<int>(info.ssi_signo));
    }
  });

  Cluster cluster(loop, dir, options);
  {
    const ControlServer server(loop, cluster);
    cluster.StartDaemons([&](const std::string& error) {
      if (code) return;
      if (error.empty()) {
        send(gate_keeper.get(), "", 1, MSG_NOSIGNAL);
      } else {
        Say(error);
        code = 1;
      }
    });
    loop.RunUntil([&] { return code.has_value(); });
  }
  bool stopped = false;
  cluster.StopDaemons([&] { stopped = true; });
  loop.RunUntil([&] { return stopped; });
  return *code;
}

}  // namespace

int WithCluster(const ClusterOptions& options, const Body& body) {
  signal(SIGCHLD, SIG_DFL);
  const sigset_t signals =
      BlockSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD});
  const Fd self = OpenProcess(getpid());
  Check(self.get(), "pidfd_open (Linux 5.3 or later is needed)");
  const ClusterDir dir = ClusterDir::Create();
  const pid_t supervisor = Fork([&] {
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    int code = 1;
    try {
      code = Supervise(dir, options, body, self);
    } catch (const std::exception& error) {
      Say(error.what());
    }
    KillChildren();
    RemoveTraces(dir);
    return code;
  });

  const int status = WaitForwardingSignals(supervisor, signals);
  if (WIFSIGNALED(status)) {
    Say("the supervisor " + DescribeExit(status));
    KillProcessesWith({std::string(kClusterVariable) + "=" + dir.path()});
    RemoveTraces(dir);
  }
  return ExitCode(status);
}

}  // namespace sim
