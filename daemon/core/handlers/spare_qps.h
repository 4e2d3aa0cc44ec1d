// Has receive QPs created before anybody asks for them, when clients say how many connections they
// expect. Such a *spare* waits in INIT, so a connection that takes it costs the adapter one command
// in place of three. Spares count against the quotas. They have no rows, so a restart destroys
// them. The clients' own spares, which are send QPs, end with these. Node owns it. Loop thread
// only.
#ifndef DAEMON_CORE_HANDLERS_SPARE_QPS_H_
#define DAEMON_CORE_HANDLERS_SPARE_QPS_H_

#include <string>

#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class SpareQps {
 public:
  SpareQps(Environment& env, DomainTable& domains) : env_(env), domains_(domains) {}

  void Expect(Domain& domain, ClientId client, uint32_t connections);
  // If it gives true, the caller's CreateQp job must take a spare.
  bool Take(Domain& domain);
  // For when the rail's device is out of QPs. Returns whether there may have been any.
  bool DestroyAllOn(const std::string& rail);

 private:
  void CreateMore(Domain& domain);
  void OnCreated(DomainId id, const Status& created);
  bool HasRoomForOneMore(const Domain& domain) const;
  void PostponeExpiry(Domain& domain);
  void DestroyAllIn(Domain& domain);

  Environment& env_;
  DomainTable& domains_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_SPARE_QPS_H_
