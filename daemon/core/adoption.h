// What the core and the device tell each other when a daemon starts. To adopt a domain is to take
// it over, with its receive QPs, from the daemon that ran before. Plain values.
#ifndef DAEMON_CORE_ADOPTION_H_
#define DAEMON_CORE_ADOPTION_H_

#include <map>
#include <vector>

#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

struct StoredQp {
  QpId id{};
  uint32_t qpn = 0;
  bool released = false;  // The previous daemon may already have destroyed it.
};

// A domain that the database has rows for.
struct StoredDomain {
  DomainId id{};
  DomainKey key;
  v1::Port port;
  std::vector<StoredQp> qps;
};

struct Adoption {
  v1::Port port;              // As it is now.
  std::vector<QpId> missing;  // The stored QPs that the device could not open.
};

// One outcome for each StoredDomain.
using Adoptions = std::map<DomainId, Result<Adoption>>;

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADOPTION_H_
