// Answers the daemon when an adapter is out of QPs, and one of an endpoint's connections should
// make room. An *evicted* connection drains first, so nothing is lost or reordered, and the next
// post makes it again. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_EVICTIONS_H_
#define CLIENT_LIB_ENDPOINT_EVICTIONS_H_

#include "client/lib/endpoint/repairer.h"

namespace xrcm::client {

class Evictions {
 public:
  Evictions(EndpointContext& context, ConnectionTable& connections, Connector& connector,
            Repairer& repairer)
      : context_(context), connections_(connections), connector_(connector), repairer_(repairer) {}

  // These are `evict_connection` and `yield_attempt` in client.proto.
  void OnEvictionAsked(const IdleConnection& least, Clock::time_point asked);
  void OnYieldAsked(const ConnectionId& id);

 private:
  // Null if that generation has ended, or is about to.
  Connection* FindAsked(const ConnectionId& id);

  EndpointContext& context_;
  ConnectionTable& connections_;
  Connector& connector_;
  Repairer& repairer_;
  // When an ask that had waited too long was last granted. The daemon asks for ever more while an
  // endpoint is silent, so the others from before then are refused. It asks again if it needs them.
  Clock::time_point caught_up_{};
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_EVICTIONS_H_
