#include "daemon/core/tables/node_record.h"

namespace xrcm::daemon {

void NodeRecord::CountStart(bool lost_state) {
  if (lost_state || incarnation() == 0) record_.set_incarnation(env_.NewId());
  record_.set_starts(starts() + 1);
  // After a downgrade, this release cannot keep a later release's fields up to date. So it drops
  // them, as it does whenever it saves any other row.
  record_.DiscardUnknownFields();
  Save();
}

void NodeRecord::SetDraining(bool draining) {
  record_.set_draining(draining);
  Save();
}

}  // namespace xrcm::daemon
