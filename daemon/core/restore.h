// How a new Node takes up where the last one stopped. Call Load, adopt each domain's QPs on the
// device, then Resume. Loop thread only, before any event.
#ifndef DAEMON_CORE_RESTORE_H_
#define DAEMON_CORE_RESTORE_H_

#include <map>
#include <vector>

#include "daemon/core/node.h"

namespace xrcm::daemon {

// Fills the tables from rows in the order of their keys. After an error, discard the node.
Status Load(Node& node, const std::vector<Row>& rows);

struct Adoption {
  v1::Port port;
  std::vector<QpId> missing;  // Recorded, but not to be had from the device.
};

// Takes an outcome for every loaded domain, says what was lost, and starts watching and dialling.
void Resume(Node& node, const std::map<DomainId, Result<Adoption>>& adoptions);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_RESTORE_H_
