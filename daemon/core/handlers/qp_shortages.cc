#include "daemon/core/handlers/qp_shortages.h"

#include <algorithm>

#include "daemon/core/describe.h"

namespace xrcm::daemon {
namespace {

constexpr Time kTick = std::chrono::milliseconds(5);
constexpr Time kLateTick = std::chrono::milliseconds(50);
// One waiter gets a turn this often although no QP was freed, to find room that others have made.
constexpr Time kProbePeriod = std::chrono::milliseconds(20);
// With no waiters, new QPs still take turns for this long after a refusal.
constexpr Time kShortAfterRefusal = std::chrono::milliseconds(50);
// If every probe has succeeded for this long, the shortage is over.
constexpr Time kOverAfterRefusal = std::chrono::seconds(1);

// These four count the time without progress.
constexpr Time kSuspectDeadlock = std::chrono::milliseconds(10);
constexpr Time kTurnToAdopted = std::chrono::milliseconds(100);
// Allows for send QPs that exist, but whose requests have yet to reach the daemon.
constexpr Time kGiveUpIfHopeless = std::chrono::milliseconds(250);
constexpr Time kGiveUp = std::chrono::seconds(5);

// An attempt this old waits for more than a QP, such as a node that is late.
constexpr Time kAgeOfStuckAttempt = std::chrono::seconds(1);
// The order of the connections is worth keeping between two phases of a job.
constexpr Time kKeptAfterLastWait = std::chrono::seconds(60);

}  // namespace

bool QpShortages::IsShort(const Domain& domain) const {
  const Shortage* shortage = Find(shortages_, domain.id());
  return shortage && shortage->last_refusal &&
         (shortage->waiters() != 0 || env_.now() - *shortage->last_refusal < kShortAfterRefusal);
}

bool QpShortages::IsAnyWaiting() const {
  return std::ranges::any_of(shortages_, [](const auto& at) { return at.second.waiters() != 0; });
}

void QpShortages::WaitForReceiveQp(Domain& domain, QpId qp, std::optional<Error> refusal,
                                   OnTurn then) {
  Shortage& shortage = BeginWait(domain, std::move(refusal));
  shortage.receives.emplace(qp, std::move(then));
  shortage.evictor.Evict(shortage.waiters());
}

bool QpShortages::CancelWait(const Domain& domain, QpId qp) {
  Shortage* shortage = Find(shortages_, domain.id());
  if (!shortage) return false;
  auto wait = shortage->receives.extract(qp);
  if (wait) wait.mapped()(Error{ECANCELED, "nobody wants the QP any more"});
  return !wait.empty();
}

void QpShortages::Handle(const ClientCall& call, const v1::AwaitQpRequest& request) {
  if (!request.refused() && !IsShort(call.domain)) return env_.Reply(call.id, v1::AwaitQpReply());
  if (!env_.StartWaitOrFail(call)) return;
  std::optional<Error> refusal;
  if (request.refused()) {
    refusal = Error{ENOMEM, StrCat(Describe(call.domain.port()), " is out of QPs")};
  }
  Shortage& shortage = BeginWait(call.domain, std::move(refusal));
  const SendWait wait{call.id, call.client, env_.DeadlinesOf(call, request.timeout_ms()).answer};
  // Most refusals follow a turn, so the caller has waited already.
  request.refused() ? shortage.sends.push_front(wait) : shortage.sends.push_back(wait);
  shortage.evictor.Evict(shortage.waiters());
}

QpShortages::Shortage& QpShortages::BeginWait(Domain& domain, std::optional<Error> refusal) {
  const DomainId id = domain.id();
  const bool begins = !IsShort(domain);
  if (!shortages_.contains(id)) {
    shortages_.emplace(id, Shortage{Evictor(env_, links_, domain)});
    env_.Log(Severity::kWarning, "shortage",
             StrCat(Describe(domain.port()), " is out of QPs, so the connections of ",
                    Describe(domain.key()), " take turns"));
  }
  Shortage& shortage = shortages_.at(id);
  if (begins) {
    shortage.last_progress = env_.now();
    shortage.next_probe = env_.now() + kProbePeriod;
    shortage.evictor.AskFewAgain();
    shortage.had_spares = spares_.DestroyAllOn(domain.key().rail);
  }
  if (refusal) {
    shortage.refusal = *std::move(refusal);
    shortage.last_refusal = env_.now();
  }
  if (!std::exchange(shortage.ticking, true)) {
    env_.CancelTimer(shortage.timer);
    ScheduleTick(id, shortage);
  }
  env_.Emit(effect::Count{effect::Count::kQpWait});
  return shortage;
}

void QpShortages::OnQpFreed(const Domain& domain) {
  Shortage* shortage = Find(shortages_, domain.id());
  if (!shortage) return;
  shortage->last_progress = env_.now();
  EndNextWait(*shortage, {});
  shortage->evictor.Evict(shortage->waiters());
}

void QpShortages::OnRotated(size_t freed) {
  for (auto& [id, shortage] : shortages_) {
    const Domain* domain = domains_.FindById(id);
    if (!domain) continue;
    for (size_t turns = std::min(freed, shortage.waiters()); turns != 0; --turns)
      OnQpFreed(*domain);
  }
}

bool QpShortages::IsHopeless(const Shortage& shortage) const {
  return !shortage.had_spares && !shortage.evictor.MayFreeQps() &&
         std::ranges::none_of(domains_.all(),
                              [](const auto& at) { return at.second.qps_awaiting_rotation != 0; });
}

void QpShortages::OnConnectionMade(const Domain& domain, const ConnectionRef& connection) {
  Shortage* shortage = Find(shortages_, domain.id());
  if (!shortage) return;
  shortage->last_progress = env_.now();
  shortage->evictor.AddConnection(connection, env_.now());
}

void QpShortages::OnConnectionKept(const Domain& domain, const ConnectionRef& connection,
                                   uint64_t idle_us) {
  Shortage* shortage = Find(shortages_, domain.id());
  if (!shortage) return;
  shortage->evictor.OnConnectionKept(connection, idle_us);
  shortage->evictor.Evict(shortage->waiters());
}

void QpShortages::ScheduleTick(DomainId id, Shortage& shortage) {
  shortage.tick_due = env_.now() + kTick;
  shortage.timer = env_.RunAfter(kTick, [this, id] { Tick(id); });
}

void QpShortages::Tick(DomainId id) {
  Shortage& shortage = shortages_.at(id);
  DropEndedWaits(shortage);
  const Domain* domain = domains_.FindById(id);
  if (!domain) {
    shortages_.erase(id);
    return;
  }
  if (shortage.waiters() == 0) {
    shortage.ticking = false;
    shortage.timer = env_.RunAfter(kKeptAfterLastWait, [this, id] { shortages_.erase(id); });
    return;
  }
  // While the daemon itself stood still, it could make no progress.
  if (const Time late = env_.now() - shortage.tick_due; late > kLateTick) {
    shortage.last_progress = std::min(shortage.last_progress + late, env_.now());
  }
  ScheduleTick(id, shortage);

  const Time stalled = env_.now() - shortage.last_progress;
  // A late tick proves nothing: the probe that was due has not been tried.
  const bool probed = env_.now() < shortage.next_probe;
  if (probed && env_.now() - *shortage.last_refusal >= kOverAfterRefusal) {
    while (shortage.waiters() != 0) EndNextWait(shortage, {});
  } else if (stalled >= kGiveUp || (stalled >= kGiveUpIfHopeless && IsHopeless(shortage))) {
    Error error = shortage.refusal;
    absl::StrAppend(&error.message, ". No connection of ", Describe(domain->key()), " on ",
                    env_.node_name(), " could be closed to make room");
    while (shortage.waiters() != 0) EndNextWait(shortage, error);
    shortage.last_refusal.reset();
  } else if (!probed) {
    shortage.next_probe = env_.now() + kProbePeriod;
    EndNextWait(shortage, {});
  }
  if (stalled >= kTurnToAdopted && !shortage.evictor.asking() &&
      domain->qps_awaiting_rotation == 0) {
    shortage.evictor.IncludeAdopted(shortage.waiters());
  }
  shortage.evictor.Evict(shortage.waiters());
  if (stalled >= kSuspectDeadlock && !shortage.evictor.asking()) BreakDeadlock(*domain, shortage);
}

void QpShortages::DropEndedWaits(Shortage& shortage) {
  std::erase_if(shortage.sends, [this](const SendWait& wait) {
    if (!domains_.FindByClient(wait.client)) {
      env_.Fail(wait.call, ClientEnded());
    } else if (env_.now() >= wait.deadline) {
      env_.Fail(wait.call, {ETIMEDOUT, StrCat("timed out waiting for a QP: the adapter of ",
                                              env_.node_name(), " has too few for the job")});
    } else {
      return false;
    }
    return true;
  });
}

// Nothing can be evicted, so this node's QPs may all be the send QPs of attempts that wait for
// nodes in the same state. If both of two such nodes gave way, both attempts would start again, for
// ever. So a node gives way only to those whose names do not come after its own.
void QpShortages::BreakDeadlock(const Domain& domain, Shortage& shortage) {
  if (shortage.waiters() == 0) return;
  const auto preferred = std::ranges::count_if(shortage.receives, [&](const auto& wait) {
    return domain.qps.at(wait.first).sender->node <= env_.node_name();
  });
  if (preferred != 0) return shortage.evictor.YieldAttempts(preferred, Time{});
  shortage.evictor.YieldAttempts(1, kAgeOfStuckAttempt);
}

// A receive QP goes first: its sender already holds a QP, and needs nothing more. But a node that
// is flooded must be able to answer, so sends get one turn in four.
void QpShortages::EndNextWait(Shortage& shortage, const Status& outcome) {
  constexpr size_t kMostReceivesInARow = 3;
  if (!shortage.receives.empty() &&
      (shortage.sends.empty() || ++shortage.receives_in_a_row <= kMostReceivesInARow)) {
    return shortage.receives.extract(shortage.receives.begin()).mapped()(outcome);
  }
  shortage.receives_in_a_row = 0;
  if (shortage.sends.empty()) return;
  const CallId call = shortage.sends.front().call;
  shortage.sends.pop_front();
  if (!outcome.ok()) return env_.Fail(call, outcome.error());
  v1::AwaitQpReply reply;
  reply.set_waited(true);
  env_.Reply(call, std::move(reply));
}

}  // namespace xrcm::daemon
