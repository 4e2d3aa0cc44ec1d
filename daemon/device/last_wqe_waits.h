// The receive QPs that are going to ERR, and whose next step waits for
// IBV_EVENT_QP_LAST_WQE_REACHED. That event says that the QP has given back any receive buffer that
// it had taken from an SRQ. No thread waits. Loop thread only.
#ifndef DAEMON_DEVICE_LAST_WQE_WAITS_H_
#define DAEMON_DEVICE_LAST_WQE_WAITS_H_

#include <functional>
#include <map>
#include <utility>

#include "daemon/core/node.h"

namespace xrcm::daemon {

class LastWqeWaits {
  struct Wait {
    bool reached = false;
    std::function<void()> then;
    TimerId timeout{};
  };
  using Waits = std::multimap<std::pair<DomainId, uint32_t>, Wait>;

 public:
  // The event never comes for an adopted QP or one that was already in ERR, and some devices may
  // not send it for XRC at all. A flush needs nothing from the network, so it should be over long
  // before this, and each release on such a device takes this long.
  static constexpr Time kLongest = std::chrono::milliseconds(50);

  using Ticket = Waits::iterator;

  explicit LastWqeWaits(Node& node) : node_(node) {}

  // Before the move to ERR, since the event can overtake the verb's result. Give the ticket to
  // either Await or Forget.
  Ticket Expect(DomainId domain, uint32_t qpn) { return waits_.insert({{domain, qpn}, {}}); }
  // Runs `then` once the event has come, or after kLongest.
  void Await(Ticket ticket, std::function<void()> then);
  void Forget(Ticket ticket) { waits_.erase(ticket); }

  // Reports the event. False if nobody expected it.
  bool Reached(DomainId domain, uint32_t qpn);

 private:
  void End(Ticket ticket);

  Node& node_;
  Waits waits_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_LAST_WQE_WAITS_H_
