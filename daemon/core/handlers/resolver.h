// Answers Resolve and CheckQueue calls from the domain's directories, and keeps the calls that have
// to wait in its LookupTable. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_RESOLVER_H_
#define DAEMON_CORE_HANDLERS_RESOLVER_H_

#include <string>

#include "daemon/core/handlers/queue_subscriber.h"
#include "daemon/core/tables/domain_table.h"

namespace xrcm::daemon {

class Resolver {
 public:
  Resolver(Environment& env, DomainTable& domains, PeerLinks& links, QueueSubscriber& subscriber)
      : env_(env), domains_(domains), links_(links), subscriber_(subscriber) {}

  void Handle(const ClientCall& call, const v1::ResolveRequest& request);
  void Handle(const ClientCall& call, const v1::CheckQueueRequest& request);

  // After the peer's directory has changed, or the peer has answered a sync.
  void RecheckLookups(Domain& domain, const std::string& peer);
  // Fails the client's waiting calls, and stops notifying it of withdrawn queues.
  void ForgetClient(Domain& domain, ClientId client);
  // Tells a user why a queue cannot be resolved yet.
  std::string ExplainUnresolved(const Domain& domain, const std::string& peer, QueueKey key) const;

 private:
  void StartLookup(const ClientCall& call, Lookup lookup, Time answer_at);
  void AnswerLookup(Domain& domain, CallId call, const Lookup& lookup);
  void AnswerResolve(Domain& domain, CallId call, const Lookup& lookup);
  void AnswerCheck(const Domain& domain, CallId call, const Lookup& lookup);
  Error ErrorForItem(const Domain& domain, const Lookup& lookup, const std::string& peer,
                     QueueKey key) const;

  Environment& env_;
  DomainTable& domains_;
  PeerLinks& links_;
  QueueSubscriber& subscriber_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_RESOLVER_H_
