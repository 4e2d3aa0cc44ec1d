#include "daemon/core/handlers/recovery.h"

#include <algorithm>
#include <string>

#include "daemon/core/describe.h"

namespace xrcm::daemon {
namespace {

std::string DescribeContents(const Domain& domain) {
  return StrCat(domain.clients.size(), " clients, ", domain.queues.size(), " queues, ",
                domain.qps.live_count(), " receive QPs and ", domain.connections.size(),
                " connections");
}

}  // namespace

Status Recovery::LoadRows(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    if (!LoadRow(row)) {
      return Error{EBADMSG, StrCat("row ", row.key.id, " of kind ", static_cast<int>(row.key.kind),
                                   " cannot be read, or contradicts the others")};
    }
  }
  for (const auto& [id, domain] : domains_.all()) {
    if (domain.clients.size() == 0) {
      return Error{EBADMSG, StrCat(Describe(domain.key()), " has no client")};
    }
  }
  for (const auto& [peer, qps] : domains_.sender_index().by_node()) links_.AddPeer(peer);
  domains_.ForEach([this](Domain& domain) {
    for (const auto& [slot, connection] : domain.connections.all()) {
      links_.AddPeer(slot.node);
      // The client may never resolve again, but must still hear when one of that node's queues
      // goes.
      domain.directories.Add(slot.node);
      domain.directories.AddReader(slot.node, slot.client);
    }
  });
  return {};
}

bool Recovery::LoadRow(const Row& row) {
  // A later release may add kinds of row, which this one can do without.
  if (row.key.kind < RowKind::kNode || row.key.kind > kLastRowKind) return true;
  return row.key.kind == RowKind::kNode ? record_.Restore(row) : domains_.Restore(row);
}

std::vector<StoredDomain> Recovery::StoredDomains() const {
  std::vector<StoredDomain> stored;
  for (const auto& [id, domain] : domains_.all()) {
    auto& qps = stored.emplace_back(StoredDomain{id, domain.key(), domain.port()}).qps;
    qps.reserve(domain.qps.all().size());
    for (const auto& [qp_id, qp] : domain.qps.all()) qps.push_back({qp_id, qp.qpn, !qp.live()});
  }
  return stored;
}

void Recovery::Resume(const Adoptions& adoptions) {
  // First, because ending a domain dials its peers, whose Hello must have the new incarnation.
  const bool adopted_any =
      std::ranges::any_of(adoptions, [](const auto& each) { return each.second.ok(); });
  record_.CountStart(/*lost_state=*/!adoptions.empty() && !adopted_any);
  for (const auto& [id, adoption] : adoptions) {
    Domain& domain = domains_.at(id);
    if (adoption.ok()) {
      ResumeDomain(domain, *adoption);
      continue;
    }
    env_.Log(Severity::kWarning, nullptr,
             StrCat("lost ", Describe(domain.key()), " with ", DescribeContents(domain), ": ",
                    adoption.error().message));
    teardown_.EndDomain(domain, "it was lost in a restart");
  }
  links_.DialAll();
}

void Recovery::ResumeDomain(Domain& domain, const Adoption& adoption) {
  size_t lost = 0;
  for (QpId id : adoption.missing) {
    const ReceiveQp& qp = domain.qps.at(id);
    lost += qp.live();
    for (ClientId client : qp.clients) {
      domain.clients.NotifyOfQpEvent(client, qp.qpn, IBV_EVENT_QP_FATAL);
    }
    domain.qps.Remove(id);
  }
  if (lost != 0) {
    env_.Log(Severity::kWarning, nullptr,
             StrCat("lost ", lost, " receive QPs of ", Describe(domain.key()),
                    ", which the device would not open again"));
  }
  env_.Log(Severity::kInfo, nullptr,
           StrCat("adopted ", Describe(domain.key()), " with ", DescribeContents(domain)));
  domain.qps.TrimQuarantine();
  for (const auto& [id, qp] : domain.qps.all()) {
    if (qp.phase == ReceiveQp::kReleased) qp_lifecycle_.DestroyReleased({domain.id(), id});
  }
  for (const auto& [id, client] : domain.clients.all()) {
    // Any events of its QPs went to the previous daemon, and were lost with it.
    if (!domain.qps.RegisteredBy(id).empty()) domain.clients.NoteMissedEvents(id);
  }
  domain.clients.WatchRestoredProcesses();
  port_events_.OnPortChanged(domain.id(), adoption.port);
  qp_events_.PollAdoptedQps(domain.id());
}

}  // namespace xrcm::daemon
