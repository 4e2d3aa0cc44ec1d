// The TCP sockets on which the daemon listens for other daemons. gRPC could listen by itself, but
// its version 1.51 never accepts again after one failed accept. PeerStreams owns it. Loop thread
// only.
#ifndef DAEMON_SERVICES_PEER_LISTENER_H_
#define DAEMON_SERVICES_PEER_LISTENER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "daemon/config/address.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

class PeerListener {
 public:
  using TakeSocket = std::function<void(int listener, Fd socket)>;
  // Gets a sentence that says where the listener answered, or the reason that it did not.
  using TrialCallback = std::function<void(const Result<std::string>&)>;

  // Listens on each address that this node has of the host or interface. A connection ends when
  // data that it sent has gone unacknowledged for `user_timeout_ms`.
  static Result<std::unique_ptr<PeerListener>> Open(Loop& loop, const Address& address,
                                                    int user_timeout_ms);

  // Calls `take` on other threads, until the process ends.
  void StartAccepting(const TakeSocket& take);
  // Connects to each socket, and sees whether the server behind it responds. All who ask while one
  // trial is running share the next.
  void TryConnecting(TrialCallback done);

 private:
  PeerListener(Loop& loop, Address address) : loop_(loop), address_(std::move(address)) {}

  void StartTrial();

  Loop& loop_;
  const Address address_;
  std::vector<Fd> sockets_;
  std::vector<TrialCallback> waiting_for_next_;
  bool trying_ = false;
  WorkerPool trial_thread_{1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_PEER_LISTENER_H_
