// Passes a receive QP's asynchronous events on to the clients and the remote sender that are
// registered with it. The device raises no events for an adopted QP, so this class polls those for
// failures. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_QP_EVENTS_H_
#define DAEMON_CORE_HANDLERS_QP_EVENTS_H_

#include "daemon/core/handlers/acceptor.h"

namespace xrcm::daemon {

class QpEvents {
 public:
  QpEvents(Environment& env, DomainTable& domains, Acceptor& acceptor)
      : env_(env), domains_(domains), acceptor_(acceptor) {}

  void OnQpEvent(DomainId id, uint32_t qpn, ibv_event_type type);
  // Polls now, and then every timers.poll until the domain has no adopted QP left. `cursor` is the
  // QP at which the last round stopped.
  void PollAdoptedQps(DomainId id, QpId cursor = {});

 private:
  Environment& env_;
  DomainTable& domains_;
  Acceptor& acceptor_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QP_EVENTS_H_
