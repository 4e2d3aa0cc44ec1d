// What the daemon stores about the node as a whole, and the row that holds it. Node owns it. Loop
// thread only.
#ifndef DAEMON_CORE_TABLES_NODE_RECORD_H_
#define DAEMON_CORE_TABLES_NODE_RECORD_H_

#include "daemon/core/environment.h"
#include "daemon/core/records.pb.h"

namespace xrcm::daemon {

class NodeRecord {
 public:
  explicit NodeRecord(Environment& env) : env_(env) {}

  // Changes when the daemon loses its state, as in a reboot, but not when it merely restarts.
  uint64_t incarnation() const { return record_.incarnation(); }
  // How many daemons have started on this database.
  uint64_t starts() const { return record_.starts(); }
  bool draining() const { return record_.draining(); }

  void CountStart(bool lost_state);
  void SetDraining(bool draining);
  bool Restore(const Row& row) { return record_.ParseFromString(row.body); }

 private:
  void Save() { env_.PutRow({DomainId{}, RowKind::kNode, 0}, record_); }

  Environment& env_;
  records::Node record_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_NODE_RECORD_H_
