#include "daemon/device/last_wqe_waits.h"

namespace xrcm::daemon {

void LastWqeWaits::AwaitEvent(Ticket ticket, std::function<void()> then) {
  Wait& wait = ticket->second;
  wait.then = std::move(then);
  if (wait.reached) return FinishWait(ticket);
  wait.timeout = loop_.RunAfter(kLongest, [this, ticket] { FinishWait(ticket); });
}

bool LastWqeWaits::OnEvent(DomainId domain, uint32_t qpn) {
  auto [next, end] = waits_.equal_range({domain, qpn});
  const bool expected = next != end;
  while (next != end) {
    const Ticket ticket = next++;
    ticket->second.reached = true;
    if (ticket->second.then) FinishWait(ticket);
  }
  return expected;
}

void LastWqeWaits::FinishWait(Ticket ticket) {
  const Wait wait = std::move(waits_.extract(ticket).mapped());
  loop_.CancelTimer(wait.timeout);
  wait.then();
}

}  // namespace xrcm::daemon
