#include "daemon/device/last_wqe_waits.h"

namespace xrcm::daemon {

void LastWqeWaits::Await(Ticket ticket, std::function<void()> then) {
  Wait& wait = ticket->second;
  wait.then = std::move(then);
  if (wait.reached) return End(ticket);
  wait.timeout = node_.At(node_.now + kLongest, [this, ticket](Node&) { End(ticket); });
}

bool LastWqeWaits::Reached(DomainId domain, uint32_t qpn) {
  auto [next, end] = waits_.equal_range({domain, qpn});
  const bool expected = next != end;
  while (next != end) {
    const Ticket ticket = next++;
    ticket->second.reached = true;
    if (ticket->second.then) End(ticket);
  }
  return expected;
}

void LastWqeWaits::End(Ticket ticket) {
  const Wait wait = std::move(waits_.extract(ticket).mapped());
  node_.Cancel(wait.timeout);
  wait.then();
}

}  // namespace xrcm::daemon
