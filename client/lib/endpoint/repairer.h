// Ends an endpoint's connections that have failed or must be replaced, and asks for their next
// generation. A connection first *drains*: it takes no new posts, and keeps its QP until every
// request in flight has completed. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_REPAIRER_H_
#define CLIENT_LIB_ENDPOINT_REPAIRER_H_

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/lib/endpoint/connector.h"
#include "client/lib/endpoint/verdicts.h"

namespace xrcm::client {

class Repairer {
 public:
  Repairer(EndpointContext& context, ConnectionTable& connections, CqBudget& budget,
           Connector& connector, Verdicts& verdicts)
      : context_(context),
        connections_(connections),
        budget_(budget),
        connector_(connector),
        verdicts_(verdicts) {}

  // An attempt that is under way is dropped at once.
  void Drain(Connection& connection, bool reconnect);
  // Flushes the requests in flight rather than wait for them.
  Status Cut(Connection& connection);
  bool has_closing_connections() const { return !closing_.empty(); }
  bool has_evicted_connections() const {
    return std::ranges::any_of(closing_, &Connection::evicted);
  }
  void EndDrainedConnections();

  void OnFailedRequest(Connection& connection, const ibv_wc& wc);
  // Without a reason, the connection still works and is only to be renewed.
  void OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason);
  // The daemon is back, and had these generations, by node, at some time after `asked_at`.
  void OnResumed(const std::map<std::string, uint64_t>& generations, Deadline asked_at);
  void OnPortUp();
  // The device will complete nothing more, so every request in flight is flushed here. All
  // connections must be draining already.
  void OnDeviceLost();

 private:
  void StopPosts(Connection& connection, Connection::State state);
  void ReportLost(Connection& connection, const Error& reason);

  // Those that are draining or broken.
  std::vector<Connection*> closing_;
  EndpointContext& context_;
  ConnectionTable& connections_;
  CqBudget& budget_;
  Connector& connector_;
  Verdicts& verdicts_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_REPAIRER_H_
