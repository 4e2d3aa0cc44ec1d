#include "daemon/services/callers.h"

#include <fcntl.h>
#include <grpcpp/server_posix.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/strings/numbers.h"
#include "daemon/core/describe.h"
#include "daemon/services/sockets.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

// gRPC does not report closed sockets, so finding how many a user still has takes a recount, which
// looks at every socket. This pause keeps a user at the limit from making the daemon recount all
// the time.
constexpr Time kBetweenRecounts = std::chrono::milliseconds(100);
// A refusal can only be explained in the answer to a call. So a user's latest few sockets past the
// limit stay open, and their calls fail.
constexpr size_t kRefusedSocketsKept = 16;

ino_t InodeOf(int fd) {
  struct stat facts{};
  return fstat(fd, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

// gRPC may close `fd` at any moment, and its number may then be reused. So this checks and shuts
// down a duplicate.
void HangUp(int fd, ino_t inode) {
  const Fd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (InodeOf(copy.get()) == inode) shutdown(copy.get(), SHUT_RDWR);
}

}  // namespace

void Callers::StartAccepting(Fd listener, grpc::Server& server) {
  AcceptOnNewThread(listener.Release(), "a local caller", [this, &server](Fd socket) {
    const Result<Caller> caller = CallerOf(socket.get());
    if (!caller.ok()) return;
    RegisterSocket(socket.get(), *caller);
    grpc::AddInsecureChannelFromFd(&server, socket.Release());
  });
}

void Callers::RegisterSocket(int fd, const Caller& caller) {
  const std::lock_guard lock(mutex_);
  if (const auto closed = sockets_.extract(fd); closed && !closed.mapped().refused) {
    --usage_[closed.mapped().caller.uid].sockets;
  }
  Usage& usage = usage_[caller.uid];
  const uint32_t limit = sockets_per_user_;
  if (usage.sockets >= limit && SinceBoot() - usage.counted >= kBetweenRecounts) {
    usage.sockets -= std::erase_if(sockets_, [&](const auto& at) {
      return at.second.caller.uid == caller.uid && !at.second.refused &&
             InodeOf(at.first) != at.second.inode;
    });
    if (usage.sockets >= limit) usage.counted = SinceBoot();
  }
  const Socket& socket = sockets_[fd] = {caller, InodeOf(fd), usage.sockets >= limit};
  if (!socket.refused) {
    ++usage.sockets;
    return;
  }
  Log(Severity::kWarning, "socket", TooManySockets(caller.uid).message);
  usage.refused.emplace_back(fd, socket.inode);
  if (usage.refused.size() > kRefusedSocketsKept) {
    std::apply(HangUp, usage.refused.front());
    usage.refused.pop_front();
  }
}

Error Callers::TooManySockets(uint32_t uid) const {
  return OverLimit(User(uid), "sockets", "sockets_per_user", sockets_per_user_, "this node");
}

Result<Caller> Callers::FindCaller(const std::string& peer) {
  int fd = -1;
  const bool numbered = peer.starts_with("fd:") && absl::SimpleAtoi(peer.substr(3), &fd);
  const std::lock_guard lock(mutex_);
  const auto found = sockets_.find(numbered ? fd : -1);
  if (found == sockets_.end()) return Error{EPERM, "xrcmd cannot tell who is calling"};
  if (found->second.refused) return TooManySockets(found->second.caller.uid);
  return found->second.caller;
}

}  // namespace xrcm::daemon
