// Gives clients the descriptor of their domain's file, which gRPC cannot carry, on a second Unix
// socket. client.proto describes the exchange. The Daemon owns it. Loop thread only.
#ifndef DAEMON_SERVICES_HANDOVER_H_
#define DAEMON_SERVICES_HANDOVER_H_

#include <functional>
#include <map>
#include <optional>

#include "base/fd.h"
#include "daemon/core/node.h"
#include "daemon/system/loop.h"

namespace xrcm::daemon {

class Handover {
 public:
  Handover(Loop& loop, Node& node, Fd listener, std::function<int(DomainId)> file_of);

 private:
  struct Requester {
    Fd socket;
    Caller caller;
    std::optional<Loop::Watch> watch;
  };

  void WatchListener();
  void AcceptRequester();
  void AnswerRequest(int socket);

  Loop& loop_;
  Node& node_;
  Fd listener_;
  std::optional<Loop::Watch> listening_;
  std::function<int(DomainId)> file_of_;
  std::map<int, Requester> requesters_;
  std::map<uint32_t, size_t> requesters_by_user_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_HANDOVER_H_
