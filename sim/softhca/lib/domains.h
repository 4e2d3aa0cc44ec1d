// Protection domains and XRC domains. domains.cc has their verbs, and those of memory regions.

#ifndef SIM_SOFTHCA_LIB_DOMAINS_H_
#define SIM_SOFTHCA_LIB_DOMAINS_H_

#include <infiniband/verbs.h>

#include "sim/softhca/lib/context.h"

namespace softhca {

// Its handle is unique in the fabric.
struct Pd : Object, ibv_pd {};

// One open of a domain.
struct Xrcd : Object, ibv_xrcd {
  uint32_t handle;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_DOMAINS_H_
