#include "daemon/core/handlers/port_events.h"

#include "daemon/core/describe.h"

namespace xrcm::daemon {
namespace {

bool SameAddress(const v1::Port& a, const v1::Port& b) {
  return a.address().lid() == b.address().lid() && a.address().gid() == b.address().gid() &&
         a.gid_index() == b.gid_index() && a.pkey_index() == b.pkey_index();
}

}  // namespace

void PortEvents::OnPortChanged(DomainId id, const v1::Port& port) {
  Domain* domain = domains_.FindById(id);
  if (!domain || !domain->open()) return;
  // A port that is down may report no address. The old one is kept, because the QPs work again if
  // the port comes back with it.
  v1::Port next = port.active() ? port : domain->port();
  next.set_active(port.active());
  if (next.SerializeAsString() == domain->port().SerializeAsString()) return;
  const bool moved = !SameAddress(domain->port(), next);
  domain->SetPort(next);

  const std::string change =
      StrCat("port ", Describe(next), " on ", env_.node_name(),
             moved ? " changed its address" : (next.active() ? " is up" : " is down"));
  env_.Log(Severity::kWarning, "port", StrCat(Describe(domain->key()), ": ", change));
  v1::Event event;
  *event.mutable_port_changed() = next;
  for (const auto& entry : domain->clients.all()) domain->clients.Notify(entry.first, event);
  if (!moved) return;

  for (const auto& entry : domain->clients.all()) {
    for (const ConnectionSlot& slot : domain->connections.SlotsOf(entry.first)) {
      connector_.LoseConnection(*domain, slot, {ENETRESET, change});
    }
  }
  acceptor_.ReportAllLost(*domain, ENETRESET);
}

// The domain cannot be kept, because the clients' SRQs and send QPs have gone too. Once the device
// is back, the next open makes a new domain, whose incarnation keeps senders from using the old SRQ
// numbers.
void PortEvents::OnDeviceLost(DomainId id, const std::string& symptom) {
  Domain* domain = domains_.FindById(id);
  if (!domain || !domain->open()) return;
  const std::string reason =
      StrCat(domain->port().device(), " has failed or was removed (", symptom, ")");
  env_.Log(Severity::kError, "device",
           StrCat(Describe(domain->key()), ": ", reason, "; see the kernel's log"));
  teardown_.EndDomain(*domain, reason);
}

}  // namespace xrcm::daemon
