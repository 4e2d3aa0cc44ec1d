// The daemon's gRPC servers, behind interfaces that keep gRPC's headers in one library. They hand
// every request to the loop thread, which alone may call them, and they last until the process
// ends.
#ifndef DAEMON_SERVICES_SERVERS_H_
#define DAEMON_SERVICES_SERVERS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "daemon/config/config.h"
#include "daemon/core/node.h"
#include "daemon/metrics/metrics.h"
#include "daemon/services/certificate.h"
#include "daemon/system/loop.h"

namespace xrcm::daemon {

// Call it before there is a second thread.
void SetUpGrpc();

class PeerStreams;

// The Client and Admin services, on the Unix socket.
class LocalServer {
 public:
  static std::unique_ptr<LocalServer> Start(Loop& loop, Node& node, Metrics& metrics,
                                            const std::optional<Certificate>& certificate,
                                            PeerStreams& peers, Fd listener);
  virtual ~LocalServer() = default;

  virtual void Apply(effect::Reply reply) = 0;
  virtual void Apply(effect::Attached attached) = 0;
  virtual void Apply(effect::Notify notify) = 0;
  // Sends what the effects since the last call have queued.
  virtual void Flush() = 0;
  // After the node's limits have changed.
  virtual void Reconfigure() = 0;
};

// The streams to and from other daemons.
class PeerStreams {
 public:
  static std::unique_ptr<PeerStreams> Create(Loop& loop, Node& node, Metrics& metrics);
  virtual ~PeerStreams() = default;

  // Starts listening once there are peers. Open streams stay open; new ones use the new addresses
  // and certificate. Without a certificate they are plain TCP. A failure changes nothing.
  virtual Status Configure(const PeersConfig& peers,
                           const std::optional<Certificate>& certificate) = 0;
  // Connects to this node's own peer port. `done` gets a sentence on success, or the failure.
  virtual void TryListener(std::function<void(const Result<std::string>&)> done) = 0;

  virtual void Apply(effect::Dial dial) = 0;
  virtual void Apply(effect::SendRequest send) = 0;
  virtual void Apply(effect::SendReply send) = 0;
  virtual void Apply(effect::CloseStream close) = 0;
  virtual void Flush() = 0;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_SERVERS_H_
