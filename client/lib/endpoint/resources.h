// An endpoint's options with their defaults filled in, and the verbs objects that its QPs are made
// from. It does not change once it is made, so any thread may read it.
#ifndef CLIENT_LIB_ENDPOINT_RESOURCES_H_
#define CLIENT_LIB_ENDPOINT_RESOURCES_H_

#include "client/lib/domain.h"
#include "client/lib/endpoint/ring_size.h"
#include "verbs_core/qp.h"

namespace xrcm::client {

struct EndpointResources {
  static Result<EndpointResources> Create(Domain& domain, xrcm_endpoint_options options);

  // Sets `depth` to what the QP got. It is slow.
  Result<verbs::SendQp> CreateSendQp(const verbs::Context& context, RingSize& depth) const;

  xrcm_endpoint_options options;
  verbs::Pd pd;
  verbs::Cq cq;
  RingSize cq_size;  // Empty for the caller's CQ.
  RingSize::Choices depths;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_RESOURCES_H_
