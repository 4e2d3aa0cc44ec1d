// The end of a receive QP that has lost its last registration. It keeps its place in the domain,
// and with that the quarantine, until the device has stopped it. It keeps a row too, so that a
// daemon that dies meanwhile leaves its successor to finish.
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

void ScheduleRotation(Node& node, Domain& domain) {
  if (std::exchange(domain.rotation_due, true)) return;
  node.At(node.now + node.settings.timers.rotation, [id = domain.id](Node& n) {
    Domain* due = n.FindDomain(id);
    if (!due) return;
    due->rotation_due = false;
    n.Run(*due, job::Rotate{}, [id](Node& after, const JobResult& result) {
      Domain* rotated = after.FindDomain(id);
      if (!rotated) return;
      if (result.ok()) return after.Emit(effect::Count{effect::Count::kRotation});
      after.Log(Severity::kWarning, "rotate",
                StrCat("cannot free the released QPs of ", Describe(rotated->key),
                       " yet: ", result.error().message));
      ScheduleRotation(after, *rotated);
    });
  });
}

void QpDestroyed(Node& node, QpRef ref, const JobResult& result) {
  Domain* domain = node.FindDomain(ref.domain);
  if (!domain) return;
  if (!result.ok()) {
    node.Log(Severity::kWarning, "destroy",
             StrCat(Describe(domain->key), ": cannot end a released QP yet, and will try again: ",
                    result.error().message));
    node.At(node.now + node.settings.timers.poll, [ref](Node& n) { DestroyReleased(n, ref); });
    return;
  }
  if (domain->qps.at(ref.qp).adopted) {
    --domain->adopted_qps;
    ScheduleRotation(node, *domain);
  }
  EraseRow(node, domain->id, RowKind::kRelease, Raw(ref.qp));
  RemoveQp(node, *domain, ref.qp);
  while (auto waiting = domain->after_release.extract(ref.qp)) waiting.mapped()(node);
}

}  // namespace

void RemoveQp(Node& node, Domain& domain, QpId id) {
  domain.qps.erase(id);
  ReleaseQuarantine(node, domain);
}

void DestroyReleased(Node& node, QpRef ref) {
  const Domain* domain = node.FindDomain(ref.domain);
  if (!domain) return;
  node.Run(*domain, job::DestroyQp{ref.qp, domain->qps.at(ref.qp).qpn},
           [ref](Node& n, const JobResult& result) { QpDestroyed(n, ref, result); });
}

void RegistrationDropped(Node& node, Domain& domain, QpId id, std::function<void(Node&)> done) {
  Qp& qp = domain.qps.at(id);
  if (qp.phase == Qp::kLive && qp.clients.empty() && !qp.sender) {
    qp.phase = Qp::kDestroying;
    domain.live_qp_by_number.erase(qp.qpn);
    EraseRow(node, domain.id, RowKind::kQp, Raw(id));
    SaveRelease(node, domain, id, qp);
    if (done) domain.after_release.emplace(id, std::move(done));
    return DestroyReleased(node, {domain.id, id});
  }
  // One that is still being created has no row; FinishCreating looks at it again.
  if (qp.phase == Qp::kLive) Save(node, domain, id, qp);
  // Otherwise attempts that time out behind a backlog would keep that backlog from ever clearing.
  if (qp.phase == Qp::kCreating) node.Run(domain, job::AbandonQp{id}, {});
  if (done) done(node);
}

void AnswerUnregister(Node& node, Domain& domain, QpId id, const Call& call) {
  const auto answer = [call = call.id](Node& n) { n.Reply(call, v1::UnregisterReceiveQpReply()); };
  const Qp* qp = Find(domain.qps, id);
  if (!qp || qp->phase != Qp::kDestroying) return answer(node);
  const Time latest = std::min<Time>(call.deadline, node.now + node.settings.timers.max_wait);
  const TimerId timeout = node.At(latest, [call = call.id, qpn = qp->qpn](Node& n) {
    n.Fail(call, {ETIMEDOUT, StrCat("receive QP ", qpn, " is unregistered, but the device on ",
                                    n.settings.node,
                                    " has not stopped it yet. xrcmd keeps trying; see its log")});
  });
  domain.after_release.emplace(id, [timeout, answer](Node& n) {
    if (n.Cancel(timeout)) answer(n);
  });
}

}  // namespace xrcm::daemon
