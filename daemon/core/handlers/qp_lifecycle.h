// Keeps the receive QPs on the device in step with the ReceiveQpTables: it has them created, and
// has them stopped and freed once they lose their last registration. Node owns it. Loop thread
// only.
//
// A released QP stays in its table until the device has stopped it. Until then it may still
// receive, so it must keep SRQ numbers in quarantine.
#ifndef DAEMON_CORE_HANDLERS_QP_LIFECYCLE_H_
#define DAEMON_CORE_HANDLERS_QP_LIFECYCLE_H_

#include <functional>
#include <map>
#include <vector>

#include "daemon/core/handlers/qp_shortages.h"

namespace xrcm::daemon {

class QpLifecycle {
 public:
  using Callback = std::function<void()>;

  QpLifecycle(Environment& env, DomainTable& domains, QpShortages& shortages)
      : env_(env), domains_(domains), shortages_(shortages) {}

  Status CheckRoomForQp(const Domain& domain) const;
  // Takes the result of a CreateQp job. Returns the QP's number if the QP is now live. Otherwise
  // the job failed, or the registrations or the domain ended while it ran.
  Result<uint32_t> FinishCreating(QpRef ref, const Result<uint32_t>& created);

  // These two start to destroy the QP if that was its last registration.
  void UnregisterClient(Domain& domain, QpId id, ClientId client);
  void UnregisterSender(Domain& domain, QpId id);
  // Has the device stop and free a released QP, and retries until that succeeds.
  void DestroyReleased(QpRef ref);

  // Runs `then` once a released QP has stopped. For any other QP it runs `then` at once.
  void AfterQpStops(QpRef ref, Callback then);
  // For a domain that is ending: removes and returns the AfterQpStops callbacks that have not run.
  std::vector<Callback> TakeCallbacks(DomainId domain);

 private:
  struct DueRotation {
    size_t periods = 0;   // Of `timers.rotation`, for which it has waited.
    bool urgent = false;  // The device has refused a receive QP meanwhile.
  };

  void ReleaseIfUnregistered(Domain& domain, QpId id);
  void OnQpDestroyed(QpRef ref, const Status& destroyed);
  void ScheduleRotation(DomainId id);
  void RotateIfWorthwhile(DomainId id);
  void OnRotated(DomainId id, size_t freed, const Status& rotated);
  Error WithQpCounts(const Domain& domain, Error error) const;

  Environment& env_;
  DomainTable& domains_;
  QpShortages& shortages_;
  std::multimap<QpRef, Callback> after_stop_;
  std::map<DomainId, DueRotation> rotations_due_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_QP_LIFECYCLE_H_
