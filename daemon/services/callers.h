// Accepts local connections on a thread of its own, and remembers who is behind each. gRPC has no
// way to ask for SO_PEERCRED, but it names a socket that it was handed "fd:N", and keeps that
// descriptor open for as long as a call on it lives. Any thread.
#ifndef DAEMON_SERVICES_CALLERS_H_
#define DAEMON_SERVICES_CALLERS_H_

#include <grpcpp/server.h>
#include <sys/types.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "base/fd.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

class Callers {
 public:
  void StartAccepting(Fd listener, grpc::Server& server);
  void SetSocketsPerUser(uint32_t limit) { sockets_per_user_ = limit; }

  // `peer` is that of a live call's context. Fails for a socket that was accepted when its user was
  // already at the limit of sockets.
  Result<Caller> FindCaller(const std::string& peer);

 private:
  struct Socket {
    Caller caller;
    ino_t inode = 0;
    bool refused = false;
  };
  struct Usage {
    size_t sockets = 0;
    Time counted{};
    std::deque<std::pair<int, ino_t>> refused;  // Oldest first.
  };

  void RegisterSocket(int fd, const Caller& caller);
  Error TooManySockets(uint32_t uid) const;

  std::atomic<uint32_t> sockets_per_user_ = 0;
  std::mutex mutex_;
  // By descriptor. gRPC does not say when it closes a socket, so closed ones remain here for a
  // while.
  std::map<int, Socket> sockets_;
  std::map<uint32_t, Usage> usage_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_CALLERS_H_
