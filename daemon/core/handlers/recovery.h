// Takes up where the previous daemon stopped. Call LoadRows, have the device adopt the
// StoredDomains, and then call Resume, all before any other event. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_RECOVERY_H_
#define DAEMON_CORE_HANDLERS_RECOVERY_H_

#include <vector>

#include "daemon/core/adoption.h"
#include "daemon/core/handlers/port_events.h"
#include "daemon/core/handlers/qp_events.h"

namespace xrcm::daemon {

class Recovery {
 public:
  Recovery(Environment& env, NodeRecord& record, DomainTable& domains, PeerLinks& links,
           QpLifecycle& qp_lifecycle, QpEvents& qp_events, PortEvents& port_events,
           Teardown& teardown)
      : env_(env),
        record_(record),
        domains_(domains),
        links_(links),
        qp_lifecycle_(qp_lifecycle),
        qp_events_(qp_events),
        port_events_(port_events),
        teardown_(teardown) {}

  // The rows come in the order of their keys. After an error, discard the node.
  Status LoadRows(const std::vector<Row>& rows);
  std::vector<StoredDomain> StoredDomains() const;
  // Ends what could not be adopted, watches the clients' processes again, and dials the peers.
  void Resume(const Adoptions& adoptions);

 private:
  bool LoadRow(const Row& row);
  void ResumeDomain(Domain& domain, const Adoption& adoption);

  Environment& env_;
  NodeRecord& record_;
  DomainTable& domains_;
  PeerLinks& links_;
  QpLifecycle& qp_lifecycle_;
  QpEvents& qp_events_;
  PortEvents& port_events_;
  Teardown& teardown_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_RECOVERY_H_
