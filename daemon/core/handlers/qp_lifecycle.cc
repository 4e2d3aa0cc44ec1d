#include "daemon/core/handlers/qp_lifecycle.h"

#include <algorithm>

#include "daemon/core/describe.h"

namespace xrcm::daemon {
namespace {

// A rotation reopens every surviving adopted QP. It may move one for each that it frees, and this
// many more for each period that it has waited. Otherwise the end of a large job, whose QPs are
// released over many periods, would move the survivors again and again.
constexpr size_t kMovesPerPeriod = 2000;

}  // namespace

Status QpLifecycle::CheckRoomForQp(const Domain& domain) const {
  return domains_.CheckQpQuota(domain, "receive QPs", [](const Domain& each) {
    return each.qps.all().size() + each.spare_qps.count;
  });
}

Result<uint32_t> QpLifecycle::FinishCreating(QpRef ref, const Result<uint32_t>& created) {
  Domain* domain = domains_.FindById(ref.domain);
  if (!domain) return ClientEnded();
  if (!created.ok()) {
    domain->qps.Remove(ref.qp);
    if (created.code() != ENOMEM) return created.error();
    for (auto& [id, due] : rotations_due_) due.urgent = true;
    return WithQpCounts(*domain, created.error());
  }
  domain->qps.MarkCreated(ref.qp, *created);
  if (domain->qps.at(ref.qp).live()) return created;
  DestroyReleased(ref);
  return ClientEnded();
}

Error QpLifecycle::WithQpCounts(const Domain& domain, Error error) const {
  size_t held = 0;
  for (const auto& [id, each] : domains_.all()) held += each.qps.live_count();
  absl::StrAppend(&error.message, ". xrcmd on ", env_.node_name(), " holds ", held,
                  " receive QPs, ", domain.qps.live_count(), " of them in this domain");
  return error;
}

void QpLifecycle::UnregisterClient(Domain& domain, QpId id, ClientId client) {
  domain.qps.Unregister(id, client);
  ReleaseIfUnregistered(domain, id);
}

void QpLifecycle::UnregisterSender(Domain& domain, QpId id) {
  domain.qps.UnregisterSender(id);
  ReleaseIfUnregistered(domain, id);
}

void QpLifecycle::ReleaseIfUnregistered(Domain& domain, QpId id) {
  const ReceiveQp::Phase phase = domain.qps.at(id).phase;
  if (phase == ReceiveQp::kReleased) DestroyReleased({domain.id(), id});
  // Behind a long backlog, connects time out and are retried. If the device still created the QPs
  // of the abandoned attempts, the backlog would never clear.
  if (phase == ReceiveQp::kCreating && !shortages_.CancelWait(domain, id)) {
    domain.RunJob(job::AbandonQp{id});
  }
}

void QpLifecycle::DestroyReleased(QpRef ref) {
  Domain* domain = domains_.FindById(ref.domain);
  if (!domain) return;
  domain->RunJob(job::DestroyQp{ref.qp, domain->qps.at(ref.qp).qpn},
                 [this, ref](const Status& destroyed) { OnQpDestroyed(ref, destroyed); });
}

void QpLifecycle::OnQpDestroyed(QpRef ref, const Status& destroyed) {
  Domain* domain = domains_.FindById(ref.domain);
  if (!domain) return;
  if (!destroyed.ok()) {
    env_.Log(Severity::kWarning, "destroy",
             StrCat(Describe(domain->key()), ": cannot end a released QP yet, and will try again: ",
                    destroyed.error().message));
    env_.RunAfter(env_.settings().timers.poll, [this, ref] { DestroyReleased(ref); });
    return;
  }
  const bool adopted = domain->qps.at(ref.qp).adopted;
  domain->qps.Remove(ref.qp);
  if (adopted) {
    ++domain->qps_awaiting_rotation;
    ScheduleRotation(ref.domain);
  } else {
    shortages_.OnQpFreed(*domain);
  }
  while (auto waiting = after_stop_.extract(ref)) waiting.mapped()();
}

void QpLifecycle::AfterQpStops(QpRef ref, Callback then) {
  const ReceiveQp* qp = domains_.FindQp(ref);
  if (!qp || qp->phase != ReceiveQp::kReleased) return then();
  after_stop_.emplace(ref, std::move(then));
}

std::vector<QpLifecycle::Callback> QpLifecycle::TakeCallbacks(DomainId domain) {
  std::vector<Callback> taken;
  auto at = after_stop_.lower_bound({domain, QpId{}});
  for (; at != after_stop_.end() && at->first.domain == domain; at = after_stop_.erase(at)) {
    taken.push_back(std::move(at->second));
  }
  return taken;
}

void QpLifecycle::ScheduleRotation(DomainId id) {
  if (!rotations_due_.try_emplace(id).second) return;
  env_.RunAfter(env_.settings().timers.rotation, [this, id] { RotateIfWorthwhile(id); });
}

void QpLifecycle::RotateIfWorthwhile(DomainId id) {
  Domain* domain = domains_.FindById(id);
  if (!domain) {
    rotations_due_.erase(id);
    return;
  }
  DueRotation& due = rotations_due_.at(id);
  const size_t freed = domain->qps_awaiting_rotation;
  const size_t allowed_moves = freed + kMovesPerPeriod * ++due.periods;
  if (domain->qps.adopted_count() > allowed_moves && !due.urgent && !shortages_.IsAnyWaiting()) {
    env_.RunAfter(env_.settings().timers.rotation, [this, id] { RotateIfWorthwhile(id); });
    return;
  }
  rotations_due_.erase(id);
  domain->RunJob(job::Rotate{},
                 [this, id, freed](const Status& rotated) { OnRotated(id, freed, rotated); });
}

void QpLifecycle::OnRotated(DomainId id, size_t freed, const Status& rotated) {
  Domain* domain = domains_.FindById(id);
  if (!domain) return;
  if (rotated.ok()) {
    // Two rotations that overlap count some QPs twice.
    domain->qps_awaiting_rotation -= std::min(freed, domain->qps_awaiting_rotation);
    shortages_.OnRotated(freed);
    return env_.Emit(effect::Count{effect::Count::kRotation});
  }
  env_.Log(Severity::kWarning, "rotate",
           StrCat("cannot free the released QPs of ", Describe(domain->key()),
                  " yet: ", rotated.error().message));
  ScheduleRotation(id);
}

}  // namespace xrcm::daemon
