#include "daemon/core/tables/node_record.h"

namespace xrcm::daemon {

void NodeRecord::CountStart(bool lost_state) {
  if (lost_state || incarnation() == 0) record_.set_incarnation(env_.NewId());
  record_.set_starts(starts() + 1);
  // After a downgrade, fields of the later release would go stale. No other row keeps them either.
  record_.DiscardUnknownFields();
  Save();
}

void NodeRecord::SetDraining(bool draining) {
  record_.set_draining(draining);
  Save();
}

}  // namespace xrcm::daemon
