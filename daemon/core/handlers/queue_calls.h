// The calls with which a client reserves, publishes and withdraws its queues. Node owns it. Loop
// thread only.
#ifndef DAEMON_CORE_HANDLERS_QUEUE_CALLS_H_
#define DAEMON_CORE_HANDLERS_QUEUE_CALLS_H_

#include "daemon/core/handlers/acceptor.h"
#include "daemon/core/handlers/queue_publisher.h"

namespace xrcm::daemon {

class QueueCalls {
 public:
  QueueCalls(Environment& env, DomainTable& domains, QueuePublisher& publisher, Acceptor& acceptor)
      : env_(env), domains_(domains), publisher_(publisher), acceptor_(acceptor) {}

  void Handle(const ClientCall& call, const v1::ReserveQueueRequest& request);
  void Handle(const ClientCall& call, const v1::PublishQueueRequest& request);
  void Handle(const ClientCall& call, const v1::WithdrawQueueRequest& request);
  void WithdrawQueuesOf(Domain& domain, ClientId client);

 private:
  // Returns false, and leaves the call unanswered, while the quarantine is full but can clear.
  bool TryToReserve(const ClientCall& call, const v1::ReserveQueueRequest& request);
  void WaitForQuarantine(const ClientCall& call, const v1::ReserveQueueRequest& request,
                         Time give_up);
  void ReplaceOldConnections(Domain& domain);
  Error QuarantineIsFull(const Domain& domain) const;
  Result<QueueKey> PublishQueue(const ClientCall& call, const v1::PublishQueueRequest& request);
  void WithdrawQueue(Domain& domain, QueueId id);

  Environment& env_;
  DomainTable& domains_;
  QueuePublisher& publisher_;
  Acceptor& acceptor_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QUEUE_CALLS_H_
