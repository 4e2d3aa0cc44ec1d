// The broker's loop: connections, and the order in which their requests and their ends are seen.

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <unordered_map>

#include "sim/softhca/broker/kernel.h"
#include "sim/softhca/control.h"

namespace softhca {
namespace {

class Epoll {
 public:
  Epoll() : fd_(epoll_create1(EPOLL_CLOEXEC)) { Require(bool{fd_}, "create an epoll descriptor"); }

  int fd() const { return fd_.get(); }

  bool Add(int fd, uint32_t events, uint64_t key) {
    epoll_event event = {.events = events, .data = {.u64 = key}};
    return epoll_ctl(fd_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
  }

  std::span<const epoll_event> Wait(int timeout) {
    const int count = epoll_wait(fd_.get(), ready_.data(), std::ssize(ready_), timeout);
    return std::span(ready_).first(std::max(count, 0));
  }

 private:
  Fd fd_;
  std::array<epoll_event, 64> ready_;
};

class Server {
 public:
  Server(const FabricSpec& fabric, const std::string& path);
  ~Server() { unlink(path_.c_str()); }

  void Run();

 private:
  // Keys of `main_`. Those of connections follow, and are even: the next odd one is for the pidfd.
  enum Key : uint8_t { kListener, kSignal, kEnds, kBacklogs, kFirstConnection };

  struct Connection {
    Fd socket;
    ucred peer;
    Fd process;
    Kernel::Context* context = nullptr;
  };

  void Accept();
  void Serve(uint64_t key);
  void Reap();

  const std::string path_;
  Epoll main_;
  Epoll ends_;  // Closed connections and ended processes.
  Epoll backlogs_;
  Kernel kernel_;
  Fd listener_;
  Fd signals_;
  Fd spare_;  // Given up to turn a caller away when descriptors have run out.
  std::unordered_map<uint64_t, Connection> connections_;
  uint64_t next_key_ = kFirstConnection;
};

Server::Server(const FabricSpec& fabric, const std::string& path)
    : path_(path),
      kernel_(fabric, backlogs_.fd(), SysfsDirectory(path)),
      spare_(open("/", O_PATH | O_CLOEXEC)) {
  // A context takes four descriptors here.
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  signals_ = Fd(signalfd(-1, &signals, SFD_CLOEXEC));
  Require(signals_ && main_.Add(signals_.get(), EPOLLIN, kSignal) &&
              main_.Add(ends_.fd(), EPOLLIN, kEnds) &&
              main_.Add(backlogs_.fd(), EPOLLIN, kBacklogs),
          "set up its event loop");

  const std::optional<sockaddr_un> address = SocketAddress(path);
  if (!address) throw std::runtime_error("a socket's path holds 107 bytes, too few for " + path);
  listener_ = Fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const auto* generic = reinterpret_cast<const sockaddr*>(&*address);
  Require(listener_ && bind(listener_.get(), generic, sizeof(*address)) == 0 &&
              chmod(path.c_str(), 0666) == 0 && listen(listener_.get(), SOMAXCONN) == 0 &&
              main_.Add(listener_.get(), EPOLLIN, kListener),
          "listen on " + path);
}

void Server::Run() {
  while (true) {
    for (const epoll_event& event : main_.Wait(kernel_.connection_manager().RunTimers())) {
      switch (event.data.u64) {
        case kSignal: {
          signalfd_siginfo taken;
          if (read(signals_.get(), &taken, sizeof(taken)) > 0) return;
          break;
        }
        case kListener:
          Accept();
          break;
        case kEnds:
          Reap();
          break;
        case kBacklogs:
          for (const epoll_event& writable : backlogs_.Wait(0)) {
            static_cast<Backlog*>(writable.data.ptr)->Flush();
          }
          break;
        default:
          Serve(event.data.u64);
      }
    }
  }
}

void Server::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && errno == EMFILE) {
    std::fputs("softhca: the broker is out of descriptors; raise `ulimit -Hn`\n", stderr);
    spare_ = {};
    close(accept(listener_.get(), nullptr, nullptr));
    spare_ = Fd(open("/", O_PATH | O_CLOEXEC));
  }
  ucred peer;
  socklen_t size = sizeof(peer);
  const uint64_t key = next_key_ += 2;
  if (socket && getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
      main_.Add(socket.get(), EPOLLIN, key) && ends_.Add(socket.get(), EPOLLRDHUP, key)) {
    connections_[key] = {.socket = std::move(socket), .peer = peer};
  }
}

void Server::Serve(uint64_t key) {
  auto found = connections_.find(key);
  if (found == connections_.end()) return;
  const int socket = found->second.socket.get();
  Call call = {};
  const int error = ReceiveMessage(socket, &call.request, sizeof(call.request), &call.received);
  if (error == EAGAIN) return;
  if (error != 0 && error != EMFILE && error != EPROTO) shutdown(socket, SHUT_RDWR);

  // Linux has destroyed a process's objects by the time anyone learns of its end. So whatever ended
  // before this request was sent goes first.
  Reap();
  found = connections_.find(key);
  if (found == connections_.end()) return;
  Connection& connection = found->second;

  const bool was_context = connection.context != nullptr;
  call.reply.error = error;
  if (error == 0) kernel_.Handle(key, connection.peer, connection.context, call);
  if (!was_context && connection.context != nullptr) {
    connection.process = Fd(static_cast<int>(syscall(SYS_pidfd_open, connection.peer.pid, 0)));
    ends_.Add(connection.process.get(), EPOLLIN, key + 1);
  }
  if (!HasReply(call.request.op)) return;
  call.reply.token = call.request.token;
  // Without a reply its caller would wait for ever.
  if (SendMessage(socket, &call.reply, sizeof(call.reply), call.to_send.get()) != 0) {
    shutdown(socket, SHUT_RDWR);
  }
}

void Server::Reap() {
  for (auto events = ends_.Wait(0); !events.empty(); events = ends_.Wait(0)) {
    for (const epoll_event& event : events) {
      const auto found = connections_.find(event.data.u64 & ~uint64_t{1});
      if (found == connections_.end()) continue;
      Connection& connection = found->second;
      if (event.data.u64 != found->first) {
        kernel_.ProcessEnded(*connection.context);
        connection.process = {};
      } else {
        if (connection.context != nullptr) kernel_.Close(*connection.context);
        kernel_.connection_manager().Close(found->first);
        connections_.erase(found);
      }
    }
  }
}

}  // namespace

void RunBroker(const FabricSpec& fabric, const std::string& socket_path,
               const std::function<void()>& ready) {
  Server server(fabric, socket_path);
  ready();
  server.Run();
  std::error_code ignored;
  std::filesystem::remove_all(SysfsDirectory(socket_path), ignored);
}

}  // namespace softhca
