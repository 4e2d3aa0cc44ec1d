// Asks the daemon for the SRQ numbers of an endpoint's destinations, and decides when each may be
// posted to. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_RESOLVER_H_
#define CLIENT_LIB_ENDPOINT_RESOLVER_H_

#include <vector>

#include "client/lib/endpoint/destination_table.h"
#include "client/lib/endpoint/repairer.h"

namespace xrcm::client {

class Resolver {
 public:
  Resolver(EndpointContext& context, DestinationTable& destinations, Repairer& repairer)
      : context_(context), destinations_(destinations), repairer_(repairer) {}

  // Does nothing for one that is resolved, unless `to_post` and its last refresh failed.
  void RequestResolve(Destination& destination, Deadline deadline, bool to_post);
  bool HasQueued() const { return !queued_.empty(); }
  void StartQueued();

  // Opens those of the connection's destinations that it can reach safely.
  void OpenDestinations(Connection& connection);
  void OnQueueGone(Connection& connection, QueueKey key, uint64_t incarnation);

 private:
  void BeginResolve(Destination& destination, Deadline deadline);
  void SendBatch(std::vector<Destination*> batch, bool must_exist);
  void OnAnswer(Destination& destination, const Result<ResolvedQueue>& answer);
  void OpenIfSafe(Destination& destination);
  void FailAsGone(Destination& destination);

  EndpointContext& context_;
  DestinationTable& destinations_;
  Repairer& repairer_;
  std::vector<Destination*> queued_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_RESOLVER_H_
