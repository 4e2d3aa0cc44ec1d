// Lets a domain's connections take turns when the device is out of QPs. The domain then has a
// *shortage*: the receive QPs and the send QPs that wait to be created, and an Evictor that frees
// QPs for them. No other domain's connections are touched. Node owns it. Loop thread only.
//
// A device may run out below the limit that it states, and other programs use it too. So nothing is
// counted here: each QP that is freed gives one waiter its turn, and a waiter that the device
// refuses comes back. docs/architecture.md says why this neither deadlocks nor livelocks.
#ifndef DAEMON_CORE_HANDLERS_QP_SHORTAGES_H_
#define DAEMON_CORE_HANDLERS_QP_SHORTAGES_H_

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "daemon/core/handlers/evictor.h"
#include "daemon/core/handlers/spare_qps.h"

namespace xrcm::daemon {

class QpShortages {
 public:
  // Gets success when the QP is to be created, or the error with which its creation ends.
  using OnTurn = std::function<void(const Status&)>;

  QpShortages(Environment& env, DomainTable& domains, PeerLinks& links, SpareQps& spares)
      : env_(env), domains_(domains), links_(links), spares_(spares) {}

  // Whether a new QP of the domain has to wait for its turn.
  bool IsShort(const Domain& domain) const;
  // Whether a QP of any domain is waiting for its turn.
  bool IsAnyWaiting() const;
  // The QP serves a sender. `refusal` is the device's, and is needed unless IsShort holds.
  void WaitForReceiveQp(Domain& domain, QpId qp, std::optional<Error> refusal, OnTurn then);
  // Ends the QP's wait with ECANCELED. Returns false if it was not waiting.
  bool CancelWait(const Domain& domain, QpId qp);
  void Handle(const ClientCall& call, const v1::AwaitQpRequest& request);

  void OnQpFreed(const Domain& domain);
  // Any domain may use the QPs that a rotation freed, so each shortage gets that many turns.
  void OnRotated(size_t freed);
  // These two are for evictable connections.
  void OnConnectionMade(const Domain& domain, const ConnectionRef& connection);
  void OnConnectionKept(const Domain& domain, const ConnectionRef& connection, uint64_t idle_us);

 private:
  struct SendWait {
    CallId call;
    ClientId client;
    Time deadline;
  };
  struct Shortage {
    size_t waiters() const { return receives.size() + sends.size(); }

    Evictor evictor;
    std::map<QpId, OnTurn> receives;  // Oldest request first.
    std::deque<SendWait> sends;
    size_t receives_in_a_row = 0;  // Turns that they got while a send waited.
    Error refusal;
    std::optional<Time> last_refusal;
    Time last_progress{};  // A QP was freed or a connection made, or the waiting began.
    Time next_probe{};
    Time tick_due{};
    TimerId timer{};
    bool ticking = false;
    bool had_spares = false;  // When the waiting began. They take a while to be destroyed.
  };

  Shortage& BeginWait(Domain& domain, std::optional<Error> refusal);
  void ScheduleTick(DomainId id, Shortage& shortage);
  void Tick(DomainId id);
  void DropEndedWaits(Shortage& shortage);
  bool IsHopeless(const Shortage& shortage) const;
  void BreakDeadlock(const Domain& domain, Shortage& shortage);
  // Ends the first wait, if there is one.
  void EndNextWait(Shortage& shortage, const Status& outcome);

  Environment& env_;
  DomainTable& domains_;
  PeerLinks& links_;
  SpareQps& spares_;
  std::map<DomainId, Shortage> shortages_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QP_SHORTAGES_H_
