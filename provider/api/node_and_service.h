// Turns the node and service strings of fi_getinfo and fi_av_insertsvc into addresses. Any thread.
// It may wait for the system's resolver, so call it without the domain's lock.

#ifndef PROVIDER_API_NODE_AND_SERVICE_H_
#define PROVIDER_API_NODE_AND_SERVICE_H_

#include <optional>
#include <string>

#include "provider/common/address.h"
#include "provider/common/failure.h"

namespace xrcm::ofi {

// The two strings, either of which may be null. Empty stands for this node, and for no service.
struct NodeAndService {
  // It also takes "SCHEME://NODE:SERVICE" as the node, with no service.
  NodeAndService(const char* given_node, const char* given_service);

  // Gives a service name. With no service, it gives an address that has only a node, and is not
  // valid. `own` is any address of this node.
  Failure Resolve(const Address& own, Address& out) const;

  // The node and the service that come so many places later, as fi_av_insertsym counts them: after
  // n09 comes n10, and after 10.0.0.255 comes 10.0.1.0. Nothing if there are none.
  std::optional<NodeAndService> Advance(size_t nodes, size_t services) const;

  std::string node;
  std::string service;
};

// Why an endpoint cannot be given this address, if it cannot. `own` is any address of this node.
Failure CheckSource(const Address& source, const Address& own);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_NODE_AND_SERVICE_H_
