// The fabric: no more than the parent of domains and event queues. Any thread.

#ifndef PROVIDER_API_FABRIC_H_
#define PROVIDER_API_FABRIC_H_

#include "provider/api/object.h"

namespace xrcm::ofi {

class Fabric : public fid_fabric, public Parent {
 public:
  using Fid = fid_fabric;

  static int Open(fi_fabric_attr* attr, fid_fabric** out, void* context);
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_FABRIC_H_
