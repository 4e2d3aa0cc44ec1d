#include "daemon/services/callers.h"

#include <grpcpp/server_posix.h>
#include <poll.h>
#include <sys/stat.h>

#include <thread>

#include "absl/strings/numbers.h"
#include "daemon/core/words.h"
#include "daemon/services/sockets.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

// A user at the limit must not make the daemon do nothing but count.
constexpr Time kBetweenRecounts = std::chrono::milliseconds(100);

ino_t InodeOf(int fd) {
  struct stat facts{};
  return fstat(fd, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

}  // namespace

void Callers::Serve(verbs::Fd listener, grpc::Server& server) {
  std::thread([this, listener = std::move(listener), &server] {
    while (true) {
      pollfd waiting{.fd = listener.get(), .events = POLLIN};
      poll(&waiting, 1, -1);
      verbs::Fd socket = AcceptCaller(listener.get());
      if (!socket) continue;
      const Result<Caller> caller = CallerOf(socket.get());
      if (caller.ok() && Admit(socket.get(), *caller)) {
        grpc::AddInsecureChannelFromFd(&server, socket.Release());
      }
    }
  }).detach();
}

bool Callers::Admit(int fd, const Caller& caller) {
  const std::lock_guard lock(mutex_);
  if (const auto closed = sockets_.extract(fd)) --usage_[closed.mapped().caller.uid].sockets;
  Usage& usage = usage_[caller.uid];
  const uint32_t limit = sockets_per_user_;
  if (usage.sockets >= limit && SinceBoot() - usage.counted >= kBetweenRecounts) {
    usage.sockets -= std::erase_if(sockets_, [&](const auto& at) {
      return at.second.caller.uid == caller.uid && InodeOf(at.first) != at.second.inode;
    });
    if (usage.sockets >= limit) usage.counted = SinceBoot();
  }
  if (usage.sockets >= limit) {
    Log(Severity::kWarning, "socket",
        OverLimit(User(caller.uid), "sockets", "sockets_per_user", limit, "this node").message);
    return false;
  }
  ++usage.sockets;
  sockets_[fd] = {caller, InodeOf(fd)};
  return true;
}

std::optional<Caller> Callers::Of(const std::string& peer) {
  int fd = -1;
  if (!peer.starts_with("fd:") || !absl::SimpleAtoi(peer.substr(3), &fd)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto found = sockets_.find(fd);
  if (found == sockets_.end()) return std::nullopt;
  return found->second.caller;
}

}  // namespace xrcm::daemon
