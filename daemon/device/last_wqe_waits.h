// The receive QPs that are going to ERR, and whose next step waits for
// IBV_EVENT_QP_LAST_WQE_REACHED. That event says that the QP has given back any receive buffer that
// it had taken from an SRQ. No thread blocks on it. The Executor owns this. Loop thread only.
#ifndef DAEMON_DEVICE_LAST_WQE_WAITS_H_
#define DAEMON_DEVICE_LAST_WQE_WAITS_H_

#include <functional>
#include <map>
#include <utility>

#include "daemon/core/types.h"
#include "daemon/system/loop.h"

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
  // not send it for XRC at all. The wait then ends after this long. A flush needs nothing from the
  // network, so it should take much less.
  static constexpr Time kLongest = std::chrono::milliseconds(50);

  using Ticket = Waits::iterator;

  explicit LastWqeWaits(Loop& loop) : loop_(loop) {}

  // Call it before the move to ERR, since the event can arrive before that verb returns. Pass the
  // ticket to either AwaitEvent or CancelWait.
  Ticket ExpectEvent(DomainId domain, uint32_t qpn) { return waits_.insert({{domain, qpn}, {}}); }
  // Runs `then` once the event has come, or after kLongest.
  void AwaitEvent(Ticket ticket, std::function<void()> then);
  void CancelWait(Ticket ticket) { waits_.erase(ticket); }

  // Returns false if nobody expected the event.
  bool OnEvent(DomainId domain, uint32_t qpn);

 private:
  void FinishWait(Ticket ticket);

  Loop& loop_;
  Waits waits_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_LAST_WQE_WAITS_H_
