// Shares an endpoint's CQ among its connections, so that it never overruns. For the endpoint's
// thread.
//
// Any request may fail and then takes a CQ entry, even an unsignalled one. So each request in a
// ring needs an entry reserved. To keep this count off the fast path, a connection reserves entries
// for a *run* of future posts at a time.
//
// An unsignalled request at the end of an idle ring keeps its entry indefinitely. So runs may take
// only half of the CQ. The other half is for posts on the slow path, which are signalled and always
// complete, so the CQ cannot fill up for good.
#ifndef CLIENT_LIB_ENDPOINT_CQ_BUDGET_H_
#define CLIENT_LIB_ENDPOINT_CQ_BUDGET_H_

#include "client/lib/endpoint/connection_table.h"

namespace xrcm::client {

class CqBudget {
 public:
  CqBudget(ConnectionTable& connections, size_t entries)
      : connections_(connections), entries_(entries) {}

  // How many of `wanted` requests can be posted now.
  size_t MakeRoom(Connection& connection, size_t wanted);
  // Opens the fast path for the connection's next run of posts.
  void ReserveRun(Connection& connection);
  // Ends its run, and keeps only the entries of the requests in its ring.
  void ReleaseUnused(Connection& connection);

 private:
  ConnectionTable& connections_;
  const size_t entries_;
  size_t reserved_ = 0;
  size_t posts_since_recount_ = 0;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CQ_BUDGET_H_
