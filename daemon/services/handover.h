// Gives clients their domain's file, which gRPC cannot carry. client.proto has the exchange. Loop
// thread only.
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
  struct Visitor {
    Fd socket;
    Caller caller;
    std::optional<Loop::Watch> watch;
  };

  void Admit();
  void Serve(int socket);

  Loop& loop_;
  Node& node_;
  Fd listener_;
  Loop::Watch listening_;
  std::function<int(DomainId)> file_of_;
  std::map<int, Visitor> visitors_;
  std::map<uint32_t, size_t> visitors_by_user_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_HANDOVER_H_
