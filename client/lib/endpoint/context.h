// What all the parts of one endpoint share. The endpoint owns it, and it is for the endpoint's
// thread, except that the verbs thread reads what is constant.
#ifndef CLIENT_LIB_ENDPOINT_CONTEXT_H_
#define CLIENT_LIB_ENDPOINT_CONTEXT_H_

#include <functional>
#include <optional>

#include "client/lib/domain.h"
#include "client/lib/endpoint/connection.h"
#include "client/lib/endpoint/scheduler.h"

namespace xrcm::client {

struct EndpointContext {
  ConnectionId IdOf(const Connection& connection) const {
    return {number, connection.node(), connection.generation()};
  }

  Scheduler scheduler;
  Domain& domain;
  // For events.
  xrcm_endpoint* const handle;
  // Tells it from the domain's other endpoints, in requests to the daemon.
  uint32_t number = 0;
  // Set once the domain is lost.
  std::optional<Error> lost;
};

// Called when a connection may be able to take posts again.
using OnConnectionUsable = std::function<void(Connection&)>;

// The daemon answers a batch as a whole, so one absent rank would hold up all the others. This is
// how long it may wait before it gives the answers that it has. 0 means up to the deadline.
inline Milliseconds PartialAnswerAfter(size_t items, uint8_t rounds) {
  return Milliseconds(items == 1 ? 0 : 128 << std::min<int>(rounds, 2));
}

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CONTEXT_H_
