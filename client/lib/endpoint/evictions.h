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
  bool MayGrant(Clock::time_point asked, Clock::time_point now);

  EndpointContext& context_;
  ConnectionTable& connections_;
  Connector& connector_;
  Repairer& repairer_;
  // When it last found asks that had waited too long, and how many of those it grants.
  Clock::time_point caught_up_{};
  size_t late_grants_ = 0;
  size_t late_grants_left_ = 0;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_EVICTIONS_H_
