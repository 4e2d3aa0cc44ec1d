// What follows when a domain's port changes, or its device goes away.
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

bool SameAddress(const v1::Port& a, const v1::Port& b) {
  return a.address().lid() == b.address().lid() && a.address().gid() == b.address().gid() &&
         a.gid_index() == b.gid_index() && a.pkey_index() == b.pkey_index();
}

}  // namespace

void PortChanged(Node& node, DomainId id, const v1::Port& port) {
  Domain* domain = node.FindDomain(id);
  if (!domain || !domain->open) return;
  // A port that is down may show no address. Its QPs work again if it comes back with the old one.
  v1::Port next = port.active() ? port : domain->port;
  next.set_active(port.active());
  if (next.SerializeAsString() == domain->port.SerializeAsString()) return;
  const bool moved = !SameAddress(domain->port, next);
  domain->port = next;
  domain->paths.clear();
  Save(node, *domain);

  const std::string change =
      StrCat("port ", Describe(next), " on ", node.settings.node,
             moved ? " changed its address" : (next.active() ? " is up" : " is down"));
  node.Log(Severity::kWarning, "port", StrCat(Describe(domain->key), ": ", change));
  v1::Event event;
  *event.mutable_port_changed() = next;
  for (const auto& [client_id, client] : domain->clients) Notify(node, client, event);
  if (!moved) return;

  for (auto& [client_id, client] : domain->clients) {
    while (!client.connections.empty()) {
      LoseConnection(node, {*domain, client_id, client}, client.connections.begin()->first,
                     {ENETRESET, change});
    }
  }
  for (auto& [qp_id, qp] : domain->qps) {
    if (qp.sender) DeclareLost(node, *qp.sender, ENETRESET);
  }
}

// Nothing can be saved: the clients' SRQs and send QPs have gone too. Once the device is back, the
// next open makes a new domain, whose incarnation keeps senders from using the old SRQ numbers.
void DeviceLost(Node& node, DomainId id, const std::string& sign) {
  Domain* domain = node.FindDomain(id);
  if (!domain || !domain->open) return;
  const std::string reason =
      StrCat(domain->port.device(), " has failed or was removed (", sign, ")");
  node.Log(Severity::kError, "device",
           StrCat(Describe(domain->key), ": ", reason, "; see the kernel's log"));
  EndDomain(node, *domain, reason, {});
}

}  // namespace xrcm::daemon
