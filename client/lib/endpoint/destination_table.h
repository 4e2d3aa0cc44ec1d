// Owns an endpoint's destinations, and keeps each connection's index of them. For the endpoint's
// thread.
#ifndef CLIENT_LIB_ENDPOINT_DESTINATION_TABLE_H_
#define CLIENT_LIB_ENDPOINT_DESTINATION_TABLE_H_

#include <list>
#include <vector>

#include "client/lib/endpoint/connector.h"

namespace xrcm::client {

class DestinationTable {
 public:
  DestinationTable(Domain& domain, ConnectionTable& connections, Connector& connector)
      : domain_(domain), connections_(connections), connector_(connector) {}

  // Takes a reference.
  Destination& FindOrAdd(const xrcm_address& address, bool must_exist);
  // For good. Its address can then be resolved anew.
  void Fail(Destination& destination, Error error);
  // After the last reference it is freed, at once or by a later FreeReleased.
  void Release(Destination& destination);

  // A released destination may have become free to go.
  void RequestSweep() { sweep_due_ = true; }
  bool sweep_due() const { return sweep_due_; }
  // For the start of a poll, when the caller has finished with the completions of the last one.
  void FreeReleased();

  std::list<Destination>& all() { return destinations_; }

 private:
  Domain& domain_;
  ConnectionTable& connections_;
  Connector& connector_;
  std::list<Destination> destinations_;
  // A request, a completion or a resolve may still point to these.
  std::vector<Destination*> released_;
  bool sweep_due_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_DESTINATION_TABLE_H_
