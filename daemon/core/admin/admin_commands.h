// The Admin calls about the node as a whole, and those with which an operator changes something.
// Node owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_ADMIN_COMMANDS_H_
#define DAEMON_CORE_ADMIN_ADMIN_COMMANDS_H_

#include <functional>

#include "daemon/core/admin/rail_status.h"
#include "daemon/core/handlers/teardown.h"

namespace xrcm::daemon {

class AdminCommands {
 public:
  using HealthAnswer = std::function<void(v1::CheckNodeReply)>;
  using HealthCheck = std::function<void(const RailStatus::Devices&, HealthAnswer)>;

  AdminCommands(Environment& env, NodeRecord& record, DomainTable& domains, const PeerLinks& links,
                RailStatus& rails, Acceptor& acceptor, Connector& connector, Teardown& teardown)
      : env_(env),
        record_(record),
        domains_(domains),
        links_(links),
        rails_(rails),
        acceptor_(acceptor),
        connector_(connector),
        teardown_(teardown),
        started_(env.now()) {}

  // The counts cover the domains that the caller may see.
  v1::NodeStatus StatusFor(const Caller& caller, const v1::Filter& filter = {}) const;
  void GetStatus(const Call& call, const v1::GetStatusRequest& request);
  // Inspects the rails, and answers with what `check` makes of them. The check itself uses files,
  // sockets and the clock, so it is not part of the core.
  void CheckNode(const Call& call, HealthCheck check);

  void DestroyDomain(const Call& call, const v1::DestroyDomainRequest& request);
  void SetDraining(const Call& call, const v1::SetDrainingRequest& request);
  void EvictPeer(const Call& call, const v1::EvictPeerRequest& request);

 private:
  bool RequirePrivilegeOrFail(const Call& call, const char* action);
  // Returns whether the whole domain ends.
  bool EndChosenClients(Domain& domain, const Caller& caller, const v1::Filter& filter,
                        std::function<void()> done);

  Environment& env_;
  NodeRecord& record_;
  DomainTable& domains_;
  const PeerLinks& links_;
  RailStatus& rails_;
  Acceptor& acceptor_;
  Connector& connector_;
  Teardown& teardown_;
  const Time started_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_ADMIN_COMMANDS_H_
