// What follows when a domain's port changes, or its device goes away. Node owns it. Loop thread
// only.
#ifndef DAEMON_CORE_HANDLERS_PORT_EVENTS_H_
#define DAEMON_CORE_HANDLERS_PORT_EVENTS_H_

#include <string>

#include "daemon/core/handlers/teardown.h"

namespace xrcm::daemon {

class PortEvents {
 public:
  PortEvents(Environment& env, DomainTable& domains, Acceptor& acceptor, Connector& connector,
             Teardown& teardown)
      : env_(env),
        domains_(domains),
        acceptor_(acceptor),
        connector_(connector),
        teardown_(teardown) {}

  // Does nothing if `port` equals the domain's record of it.
  void OnPortChanged(DomainId id, const v1::Port& port);
  void OnDeviceLost(DomainId id, const std::string& symptom);

 private:
  Environment& env_;
  DomainTable& domains_;
  Acceptor& acceptor_;
  Connector& connector_;
  Teardown& teardown_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_PORT_EVENTS_H_
