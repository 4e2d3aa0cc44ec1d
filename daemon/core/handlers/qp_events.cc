#include "daemon/core/handlers/qp_events.h"

#include <optional>
#include <set>
#include <vector>

#include "daemon/core/describe.h"

namespace xrcm::daemon {
namespace {

// Each query is a firmware command, so a round polls only this many of the QPs that serve remote
// senders. Those senders notice a failure by themselves anyway.
constexpr size_t kServingQpsPerRound = 256;

bool IsWorking(const ReceiveQp& qp) { return qp.live() && qp.state != IBV_QPS_ERR; }

// Every adopted QP that a local client is registered with, and the next few after `cursor`.
std::vector<QpId> ChooseQpsToPoll(const Domain& domain, QpId& cursor) {
  std::set<QpId> chosen;
  for (const auto& [client_id, client] : domain.clients.all()) {
    for (QpId id : domain.qps.RegisteredBy(client_id)) {
      const ReceiveQp& qp = domain.qps.at(id);
      if (qp.adopted && IsWorking(qp)) chosen.insert(id);
    }
  }
  // The adopted QPs are the oldest, so they come first in the table.
  auto at = domain.qps.all().upper_bound(cursor);
  const auto more = [&] { return at != domain.qps.all().end() && at->second.adopted; };
  for (size_t seen = 0; seen < kServingQpsPerRound && more(); ++seen, ++at) {
    if (IsWorking(at->second)) chosen.insert(at->first);
    cursor = at->first;
  }
  if (!more()) cursor = {};
  return {chosen.begin(), chosen.end()};
}

}  // namespace

void QpEvents::OnQpEvent(DomainId id, uint32_t qpn, ibv_event_type type) {
  Domain* domain = domains_.FindById(id);
  const std::optional<QpId> qp_id = domain ? domain->qps.FindLive(qpn) : std::nullopt;
  if (!qp_id) return;
  const ReceiveQp& qp = domain->qps.at(*qp_id);
  for (ClientId client : qp.clients) domain->clients.NotifyOfQpEvent(client, qpn, type);
  if (type != IBV_EVENT_QP_FATAL && type != IBV_EVENT_QP_REQ_ERR &&
      type != IBV_EVENT_QP_ACCESS_ERR) {
    return;
  }
  domain->qps.SetAttributes(*qp_id, IBV_QPS_ERR, qp.peer_qpn);
  if (!qp.sender) return;
  env_.Log(
      Severity::kWarning, "qp failed",
      StrCat("receive QP ", qpn, " for ", qp.sender->node, " failed in ", Describe(domain->key())));
  acceptor_.ReportLost(*domain, *qp_id, EIO);
}

void QpEvents::PollAdoptedQps(DomainId id, QpId cursor) {
  Domain* domain = domains_.FindById(id);
  if (!domain || domain->qps.adopted_count() == 0) return;
  job::FindFailedQps poll{ChooseQpsToPoll(*domain, cursor)};
  domain->RunJob(std::move(poll), [this, id, cursor](const Result<std::vector<QpId>>& failed) {
    env_.RunAfter(env_.settings().timers.poll, [this, id, cursor] { PollAdoptedQps(id, cursor); });
    if (!failed.ok()) return;
    for (QpId qp_id : *failed) {
      const ReceiveQp* qp = domains_.FindQp({id, qp_id});
      if (qp && IsWorking(*qp)) OnQpEvent(id, qp->qpn, IBV_EVENT_QP_FATAL);
    }
  });
}

}  // namespace xrcm::daemon
