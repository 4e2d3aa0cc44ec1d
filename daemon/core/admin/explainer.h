// Answers `xrcctl domain why`: what a domain's clients wait for, and what is broken in it. Node
// owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_EXPLAINER_H_
#define DAEMON_CORE_ADMIN_EXPLAINER_H_

#include "daemon/core/handlers/connector.h"
#include "daemon/core/handlers/resolver.h"

namespace xrcm::daemon {

class Explainer {
 public:
  Explainer(Environment& env, const DomainTable& domains, const PeerLinks& links,
            const Resolver& resolver, const Connector& connector)
      : env_(env), domains_(domains), links_(links), resolver_(resolver), connector_(connector) {}

  void ExplainDomain(const Call& call, const v1::ListRequest& request);

 private:
  class Findings;

  void ExamineLookups(const Domain& domain, Findings& findings) const;
  void ExamineClient(const Domain& domain, ClientId id, Findings& findings) const;
  void ExamineQps(const Domain& domain, Findings& findings) const;
  void ExamineLinks(const Domain& domain, Findings& findings) const;

  Environment& env_;
  const DomainTable& domains_;
  const PeerLinks& links_;
  const Resolver& resolver_;
  const Connector& connector_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_EXPLAINER_H_
