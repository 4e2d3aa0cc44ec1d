// Descriptors, sockets and processes, as xrcm-sim uses them. Every process of xrcm-sim has one
// thread, so a child may run ordinary code between fork and exec. Failures are thrown.

#ifndef SIM_CLI_POSIX_H_
#define SIM_CLI_POSIX_H_

#include <signal.h>
#include <sys/types.h>
#include <unistd.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace sim {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    other.Close();
    return *this;
  }
  ~Fd() { Close(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void Close() {
    if (fd_ >= 0) close(std::exchange(fd_, -1));
  }

 private:
  int fd_ = -1;
};

// Returns the result of a system call, or throws errno with `what` if it is negative.
int Check(long result, const std::string& what);

// Prints "xrcm-sim: message" on standard error.
void Say(const std::string& message);

// A Unix socket bound to `path` that any user who can reach it may use. It listens unless it is a
// datagram socket. `type` may carry SOCK_NONBLOCK.
Fd BindUnix(const std::string& path, int type);
Fd ConnectUnix(const std::string& path);

// A signal that is blocked waits for sigwaitinfo or a signalfd.
sigset_t BlockSignals(std::initializer_list<int> signals);

// Runs `body` in a child with no signal blocked, and exits it with the result. The child is killed
// when this process ends.
pid_t Fork(const std::function<int()>& body);

// Replaces this process, searching PATH. If it cannot, says why and exits as a shell would.
[[noreturn]] void Exec(const std::vector<std::string>& command);

// The same as a shell's $? for a wait status.
int ExitCode(int wait_status);
// "exited with status 3" or "was killed by SIGKILL".
std::string DescribeExit(int wait_status);
// Waits for a child and returns its wait status.
int Wait(pid_t pid);
// The same, and meanwhile passes it `signals`, which are blocked and include SIGCHLD. Those from
// the terminal are left out: it sends them to its whole process group.
int WaitForwardingSignals(pid_t pid, const sigset_t& signals);

// Invalid if the process has gone.
Fd OpenProcess(pid_t pid);

// Kills the processes and waits until they are dead.
void KillProcesses(const std::vector<pid_t>& pids);
// The same for every other process that was started with all of these NAME=VALUE entries.
void KillProcessesWith(const std::vector<std::string>& environment);
// Kills and reaps this process's children, and for a subreaper thereby all of its descendants.
void KillChildren();

void SetVariable(const std::string& name, const std::string& value);
// Empty if it is not set.
std::string Variable(const std::string& name);

// Empty if it cannot be read.
std::string ReadFile(const std::string& path);

std::string Join(const std::vector<std::string>& parts, const std::string& separator);

}  // namespace sim

#endif  // SIM_CLI_POSIX_H_
