#include "sim/cli/service.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <sstream>

namespace sim {
namespace {

using std::chrono::seconds;

constexpr seconds kStartTimeout{90};  // systemd's default.
constexpr seconds kStopTimeout{10};
constexpr int kMaxFailedStarts = 3;
constexpr int kFirstPassedFd = 3;
constexpr size_t kMaxFdsPerMessage = 253;  // The kernel's SCM_MAX_FD.

// Moves the descriptors to 3, 4, ..., whatever those numbers hold now, and closes all others.
void Renumber(std::vector<int> fds) {
  const int end = kFirstPassedFd + static_cast<int>(fds.size());
  for (int& fd : fds) {
    if (fd < end) fd = Check(fcntl(fd, F_DUPFD_CLOEXEC, end), "dup");
  }
  int next = kFirstPassedFd;
  for (int fd : fds) Check(dup2(fd, next++), "dup2");
  closefrom(end);
}

void BecomeUser(uid_t uid) {
  Check(setgroups(0, nullptr), "setgroups");
  Check(setgid(uid), "setgid");
  Check(setuid(uid), "setuid");
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // Changing user cleared it.
}

std::string Tail(const std::string& text) {
  constexpr size_t kMaxBytes = 2000;
  const size_t start = text.size() > kMaxBytes ? text.find('\n', text.size() - kMaxBytes) + 1 : 0;
  return text.substr(start, text.find_last_not_of('\n') + 1 - start);
}

}  // namespace

Service::Service(EventLoop& loop, ClusterDir dir, std::string node, ServiceOptions options,
                 std::string log_path)
    : loop_(loop),
      dir_(std::move(dir)),
      node_(std::move(node)),
      options_(std::move(options)),
      log_path_(std::move(log_path)),
      log_(Check(open(log_path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644),
                 log_path_)),
      notify_socket_(BindUnix(dir_.notify(node_), SOCK_DGRAM | SOCK_NONBLOCK)),
      store_(loop, options_.store_size) {
  const int on = 1;
  Check(setsockopt(notify_socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)), "SO_PASSCRED");
  notifications_ = loop_.Watch(notify_socket_.get(), EPOLLIN, [this] { ReadNotifications(); });
  EmptyRuntimeDirectory();
}

void Service::Start(Done ready) {
  if (state_ == State::kRunning) return ready("");
  if (state_ == State::kStopping) {
    stop_waiters_.push_back([this, ready] { Start(ready); });
    return;
  }
  start_waiters_.push_back(std::move(ready));
  if (state_ == State::kStarting) return;
  failed_starts_ = 0;
  Spawn();
}

void Service::Stop(int signal, std::function<void()> stopped) {
  state_ = pid_ != 0 ? State::kStopping : State::kStopped;
  timer_.reset();
  FinishStart("the daemon of " + node_ + " was stopped before it was ready");
  if (pid_ == 0) return stopped();
  stop_waiters_.push_back(std::move(stopped));
  kill(pid_, signal);
  kill(pid_, SIGCONT);
  timer_ = loop_.After(kStopTimeout, [this] {
    Log("the daemon did not stop in time");
    kill(pid_, SIGKILL);
  });
}

void Service::CloseSockets() {
  grpc_socket_.Close();
  handover_socket_.Close();
}

void Service::EmptyRuntimeDirectory() {
  CloseSockets();
  const std::string runtime = dir_.runtime(node_);
  std::filesystem::remove_all(runtime);
  std::filesystem::create_directory(runtime);
  if (options_.uid) Check(chown(runtime.c_str(), *options_.uid, *options_.uid), runtime);
}

void Service::QueueEnvironment(std::vector<std::string> environment) {
  queued_environments_.push_back(std::move(environment));
}

void Service::Spawn() {
  std::vector<Passed> passed;
  if (options_.socket_activation) {
    if (!grpc_socket_) {
      grpc_socket_ = BindUnix(dir_.socket(node_), SOCK_STREAM);
      handover_socket_ = BindUnix(dir_.runtime(node_) + "/handover.sock", SOCK_SEQPACKET);
    }
    passed = {{"grpc", grpc_socket_.get()}, {"handover", handover_socket_.get()}};
  }
  for (const auto& entry : store_.entries()) passed.push_back({entry.name, entry.fd.get()});
  // systemd promises no order, so a daemon must go by the names.
  std::ranges::shuffle(passed, shuffler_);

  std::vector<std::string> environment = options_.environment;
  if (!queued_environments_.empty()) {
    std::ranges::copy(queued_environments_.front(), std::back_inserter(environment));
    queued_environments_.pop_front();
  }

  Log("start " + std::to_string(++starts_) + ", with " + std::to_string(store_.entries().size()) +
      " stored descriptors");
  state_ = State::kStarting;
  pid_ = Fork([&]() -> int { ExecDaemon(passed, environment); });
  loop_.OnExit(pid_, [this](int wait_status) { OnExit(wait_status); });
  timer_ = loop_.After(kStartTimeout, [this] {
    Log("the daemon did not report that it was ready in time");
    failed_starts_ = kMaxFailedStarts;
    kill(pid_, SIGKILL);
  });
}

void Service::ExecDaemon(const std::vector<Passed>& passed,
                         const std::vector<std::string>& environment) const {
  setsid();
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(log_.get(), STDOUT_FILENO);
  dup2(log_.get(), STDERR_FILENO);
  std::vector<int> fds;
  std::vector<std::string> names;
  for (const Passed& one : passed) {
    fds.push_back(one.fd);
    names.push_back(one.name);
  }
  Renumber(fds);

  dir_.EnterNode(node_);
  for (const char* name :
       {"LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "FDSTORE", "WATCHDOG_PID", "WATCHDOG_USEC"}) {
    unsetenv(name);
  }
  SetVariable("NOTIFY_SOCKET", dir_.notify(node_));
  if (!fds.empty()) {
    SetVariable("LISTEN_PID", std::to_string(getpid()));
    SetVariable("LISTEN_FDS", std::to_string(fds.size()));
    SetVariable("LISTEN_FDNAMES", Join(names, ":"));
  }
  if (options_.store_size > 0) SetVariable("FDSTORE", std::to_string(options_.store_size));
  if (options_.watchdog.count() > 0) {
    SetVariable("WATCHDOG_PID", std::to_string(getpid()));
    SetVariable("WATCHDOG_USEC", std::to_string(options_.watchdog.count() * 1000));
  }
  for (const std::string& entry : environment) {
    const size_t equals = entry.find('=');
    SetVariable(entry.substr(0, equals), entry.substr(equals + 1));
  }
  if (options_.uid) BecomeUser(*options_.uid);
  Exec({options_.program.empty() ? Installed("bin/xrcmd") : options_.program, "--config",
        dir_.config(node_)});
}

void Service::ReadNotifications() {
  for (;;) {
    char text[PIPE_BUF];
    alignas(cmsghdr) char
        control[CMSG_SPACE(sizeof(ucred)) + CMSG_SPACE(kMaxFdsPerMessage * sizeof(int))];
    iovec data = {.iov_base = text, .iov_len = sizeof(text)};
    msghdr message = {.msg_iov = &data,
                      .msg_iovlen = 1,
                      .msg_control = control,
                      .msg_controllen = sizeof(control)};
    const ssize_t size = recvmsg(notify_socket_.get(), &message, MSG_CMSG_CLOEXEC);
    if (size < 0) return;

    ucred sender = {};
    std::vector<Fd> fds;
    for (cmsghdr* part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
      if (part->cmsg_type == SCM_CREDENTIALS) std::memcpy(&sender, CMSG_DATA(part), sizeof(sender));
      if (part->cmsg_type != SCM_RIGHTS) continue;
      for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int fd;
        std::memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
        fds.emplace_back(fd);
      }
    }
    // softhca's descriptors are sockets.
    const auto is_device = [](const Fd& fd) { return isfdtype(fd.get(), S_IFSOCK) == 1; };
    if (refuses_devices_ && std::ranges::any_of(fds, is_device)) continue;
    // NotifyAccess=main.
    if (pid_ != 0 && sender.pid == pid_ && !(message.msg_flags & MSG_TRUNC)) {
      HandleNotification(std::string(text, size), std::move(fds));
    }
  }
}

void Service::HandleNotification(const std::string& text, std::vector<Fd> fds) {
  std::map<std::string, std::string> fields;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t equals = line.find('=');
    fields.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  // Closing its descriptor answers a barrier. Whatever came with one is ignored.
  if (fields["BARRIER"] == "1") return;

  if (fields["FDSTOREREMOVE"] == "1") {
    store_.Remove(fields["FDNAME"]);
  } else if (fields["FDSTORE"] == "1") {
    for (Fd& fd : fds) {
      if (!store_.Add(fields["FDNAME"], std::move(fd), fields["FDPOLL"] != "0")) {
        Log("the descriptor store is full; dropped '" + fields["FDNAME"] + "'");
      }
    }
  }
  if (fields["WATCHDOG"] == "1" && state_ == State::kRunning) FeedWatchdog();
  if (fields["READY"] == "1" && state_ == State::kStarting) {
    state_ = State::kRunning;
    failed_starts_ = 0;
    FeedWatchdog();
    FinishStart("");
  }
}

void Service::FeedWatchdog() {
  timer_.reset();
  if (options_.watchdog.count() == 0) return;
  timer_ = loop_.After(options_.watchdog, [this] {
    Log("the watchdog was not fed");
    kill(pid_, SIGABRT);
    kill(pid_, SIGCONT);
  });
}

void Service::OnExit(int wait_status) {
  // As in systemd, what a process sent before it died counts. It is not ready, whatever it said.
  const State before = std::exchange(state_, State::kStopping);
  ReadNotifications();
  pid_ = 0;
  timer_.reset();
  Log("the daemon " + DescribeExit(wait_status));
  const int code = ExitCode(wait_status);
  const bool ended_from_outside = code == 128 + SIGKILL || code == 128 + SIGTERM;
  if (code != 0 && !ended_from_outside) ++crashes_;

  if (before == State::kStopping) {
    state_ = State::kStopped;
    for (const auto& stopped : std::exchange(stop_waiters_, {})) stopped();
    return;
  }
  if (before == State::kStarting && !ended_from_outside) ++failed_starts_;
  if (failed_starts_ >= kMaxFailedStarts) {
    state_ = State::kFailed;
    FinishStart("the daemon of " + node_ + " does not start. Its log ends:\n" +
                Tail(ReadFile(log_path_)));
    return;
  }
  state_ = State::kStarting;
  timer_ = loop_.After(options_.restart_delay, [this] { Spawn(); });
}

void Service::FinishStart(const std::string& error) {
  for (const Done& ready : std::exchange(start_waiters_, {})) ready(error);
}

void Service::Log(const std::string& message) const {
  dprintf(log_.get(), "xrcm-sim: %s\n", message.c_str());
}

}  // namespace sim
