// Ends clients and domains, and with them all that they hold in the other handlers. Node owns it.
// Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_TEARDOWN_H_
#define DAEMON_CORE_HANDLERS_TEARDOWN_H_

#include <functional>
#include <string>

#include "daemon/core/handlers/acceptor.h"
#include "daemon/core/handlers/connector.h"
#include "daemon/core/handlers/qp_lifecycle.h"
#include "daemon/core/handlers/queue_calls.h"
#include "daemon/core/handlers/resolver.h"

namespace xrcm::daemon {

class Teardown {
 public:
  Teardown(Environment& env, DomainTable& domains, QpLifecycle& qp_lifecycle, Acceptor& acceptor,
           QueuePublisher& publisher, QueueSubscriber& subscriber, QueueCalls& queue_calls,
           Resolver& resolver, Connector& connector)
      : env_(env),
        domains_(domains),
        qp_lifecycle_(qp_lifecycle),
        acceptor_(acceptor),
        publisher_(publisher),
        subscriber_(subscriber),
        queue_calls_(queue_calls),
        resolver_(resolver),
        connector_(connector) {}

  // The domain ends too if this was its last client. `how` completes "its last client ..." in the
  // log. `done` runs once the QPs that this released have stopped.
  void EndClient(Domain& domain, ClientId client, const char* how, std::function<void()> done = {});
  // The event streams of any remaining clients end with an error that gives `reason`. `done` runs
  // once the device has closed the domain.
  void EndDomain(Domain& domain, const std::string& reason, std::function<void()> done = {});
  // Ends a client whose process lives on, in a domain that has other clients. Its event stream ends
  // with an error that gives `reason`. `done` is as for EndClient.
  void ExpelClient(Domain& domain, ClientId client, const std::string& reason,
                   std::function<void()> done);

 private:
  // Removes the client with its stream, waiting calls and connections. Its queues and registrations
  // are left to the caller.
  void RemoveClient(Domain& domain, ClientId client, const Status& stream_outcome);
  void ReleaseQueuesAndQps(Domain& domain, ClientId client, std::function<void()> done);
  void LogTotals(const Domain& domain, const std::string& headline);

  Environment& env_;
  DomainTable& domains_;
  QpLifecycle& qp_lifecycle_;
  Acceptor& acceptor_;
  QueuePublisher& publisher_;
  QueueSubscriber& subscriber_;
  QueueCalls& queue_calls_;
  Resolver& resolver_;
  Connector& connector_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_TEARDOWN_H_
