#include "sim/cli/posix.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

namespace sim {
namespace {

sockaddr_un UnixAddress(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    throw std::system_error(ENAMETOOLONG, std::generic_category(), path);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

std::vector<pid_t> FindProcesses(const std::function<bool(const std::string& proc)>& matches) {
  std::vector<pid_t> pids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid > 0 && pid != getpid() && matches(entry.path())) pids.push_back(pid);
  }
  return pids;
}

}  // namespace

int Check(long result, const std::string& what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return static_cast<int>(result);
}

void Say(const std::string& message) { std::fprintf(stderr, "xrcm-sim: %s\n", message.c_str()); }

Fd BindUnix(const std::string& path, int type) {
  const sockaddr_un address = UnixAddress(path);
  Fd fd(Check(socket(AF_UNIX, type | SOCK_CLOEXEC, 0), "socket"));
  unlink(path.c_str());
  Check(bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), path);
  Check(chmod(path.c_str(), 0666), path);
  if ((type & ~SOCK_NONBLOCK) != SOCK_DGRAM) Check(listen(fd.get(), SOMAXCONN), path);
  return fd;
}

Fd ConnectUnix(const std::string& path) {
  const sockaddr_un address = UnixAddress(path);
  Fd fd(Check(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  Check(connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), path);
  return fd;
}

sigset_t BlockSignals(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (int signal : signals) sigaddset(&set, signal);
  sigprocmask(SIG_BLOCK, &set, nullptr);
  return set;
}

pid_t Fork(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t parent = getpid();
  if (const pid_t child = Check(fork(), "fork"); child != 0) return child;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  int code = 1;
  try {
    code = body();
  } catch (const std::exception& error) {
    Say(error.what());
  }
  std::fflush(nullptr);
  _exit(code);
}

void Exec(const std::vector<std::string>& command) {
  std::vector<char*> argv;
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  const int error = errno;
  Say("cannot run " + command[0] + ": " + std::strerror(error));
  _exit(error == ENOENT ? 127 : 126);
}

int ExitCode(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string DescribeExit(int wait_status) {
  if (WIFEXITED(wait_status)) {
    return "exited with status " + std::to_string(WEXITSTATUS(wait_status));
  }
  const char* name = sigabbrev_np(WTERMSIG(wait_status));
  return name != nullptr ? std::string("was killed by SIG") + name
                         : "was killed by signal " + std::to_string(WTERMSIG(wait_status));
}

int Wait(pid_t pid) {
  int status = 0;
  Check(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)), "waitpid");
  return status;
}

int WaitForwardingSignals(pid_t pid, const sigset_t& signals) {
  int status = 0;
  while (waitpid(pid, &status, WNOHANG) == 0) {
    siginfo_t info;
    if (sigwaitinfo(&signals, &info) < 0 || info.si_signo == SIGCHLD) continue;
    // A hang-up goes to the session's leader alone.
    if (info.si_code != SI_KERNEL || info.si_signo == SIGHUP) kill(pid, info.si_signo);
  }
  return status;
}

Fd OpenProcess(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

void KillProcesses(const std::vector<pid_t>& pids) {
  // A process in uninterruptible sleep must not hang the whole cluster.
  constexpr int kPatienceMs = 30'000;
  std::vector<Fd> dying;
  for (pid_t pid : pids) {
    Fd process = OpenProcess(pid);
    if (process && syscall(SYS_pidfd_send_signal, process.get(), SIGKILL, nullptr, 0) == 0) {
      dying.push_back(std::move(process));
    }
  }
  for (const Fd& process : dying) {
    pollfd dead = {.fd = process.get(), .events = POLLIN};
    TEMP_FAILURE_RETRY(poll(&dead, 1, kPatienceMs));
  }
}

void KillProcessesWith(const std::vector<std::string>& environment) {
  const auto matches = [&](const std::string& proc) {
    const std::string entries = '\0' + ReadFile(proc + "/environ");
    return std::ranges::all_of(environment, [&](const std::string& entry) {
      return entries.find('\0' + entry + '\0') != std::string::npos;
    });
  };
  // A later pass finds those that were forked during the one before.
  for (int pass = 0; pass < 16; ++pass) {
    const std::vector<pid_t> pids = FindProcesses(matches);
    if (pids.empty()) return;
    KillProcesses(pids);
  }
}

void KillChildren() {
  const std::string parent = "\nPPid:\t" + std::to_string(getpid()) + "\n";
  for (;;) {
    pid_t reaped;
    do reaped = waitpid(-1, nullptr, WNOHANG);
    while (reaped > 0);
    if (reaped < 0) return;
    std::vector<pid_t> children = FindProcesses([&](const std::string& proc) {
      return ReadFile(proc + "/status").find(parent) != std::string::npos;
    });
    // One that became another user, through sudo for instance, is beyond reach.
    std::erase_if(children, [](pid_t child) { return kill(child, SIGKILL) != 0; });
    if (children.empty()) return;
    for (pid_t child : children) Wait(child);
  }
}

void SetVariable(const std::string& name, const std::string& value) {
  Check(setenv(name.c_str(), value.c_str(), 1), "set $" + name);
}

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

std::string ReadFile(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  char block[16384];
  for (ssize_t size; (size = read(file.get(), block, sizeof(block))) > 0;) text.append(block, size);
  return text;
}

std::string Join(const std::vector<std::string>& parts, const std::string& separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text += (i > 0 ? separator : "") + parts[i];
  return text;
}

}  // namespace sim
