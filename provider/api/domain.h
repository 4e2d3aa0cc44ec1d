// A libfabric domain. Its one lock guards it and all its endpoints, queues, counters and address
// vectors, whatever threading level was asked for, since the progress thread uses them too.

#ifndef PROVIDER_API_DOMAIN_H_
#define PROVIDER_API_DOMAIN_H_

#include <rdma/fi_domain.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "provider/api/event_queue.h"
#include "provider/api/fabric.h"
#include "provider/api/wait_object.h"
#include "provider/common/process.h"
#include "provider/protocol/region_table.h"

namespace xrcm::ofi {

class Engine;

class Domain : public fid_domain, public Parent {
 public:
  using Fid = fid_domain;

  static int Open(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context);

  uint32_t api_version() const { return fabric_->api_version; }

  bool has_automatic_progress() const { return automatic_progress_; }
  // For the endpoints that are not bound to an event queue. It may be null.
  EventQueue* events() const { return events_.get(); }
  int Bind(struct fid* other, uint64_t flags);
  static int Control(int command, void* argument);

  // True in the child of a fork, where the endpoints are the parent's and the lock may be held for
  // good. Whatever would take the lock gives -ECHILD instead.
  bool inherited() const { return process_.inherited(); }

  // A spin lock. Since waiters poll, unlocking is a plain store, and a call pays for one atomic
  // instruction where a mutex would take two.
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      WaitForLock();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

  // For the progress thread, in place of `lock`.
  void LockFromBackground();

  // These need the lock.
  void Add(Engine* engine);
  void Remove(Engine* engine) { std::erase(engines_, engine); }
  const std::vector<Engine*>& engines() const { return engines_; }
  RegionTable& regions() { return regions_; }
  // Advances every endpoint that was added. True if any of them has failed.
  bool Progress();
  // The same, for a thread that may go to sleep next. From now on, anything that arrives wakes the
  // progress thread. That lasts while the domain has a *sleeper*: a wait object that is armed.
  bool PrepareForSleeper();
  void AddSleeper(WaitObject& sleeper) { sleepers_.PushBack(&sleeper); }
  void RemoveSleeper(WaitObject& sleeper) { sleepers_.Remove(&sleeper); }
  bool has_sleepers() const { return !sleepers_.empty(); }
  void WakeSleepers();
  // Engine::FinalError for the endpoints that are bound to this queue or counter. It is -FI_EAGAIN
  // if any of them says so, and 0 if none has failed.
  int FinalErrorFor(const Parent& queue_or_counter);

  // Without the lock, after a poll that found nothing. The lock is not fair, so a thread that
  // polls in a loop would otherwise starve one that wants to send.
  void YieldIfContended() const;

 private:
  Domain(Fabric* fabric, const fi_info& info, void* context);
  void WaitForLock();

  const Use<Fabric> fabric_;
  const ProcessStamp process_;
  const bool always_yield_;
  const bool automatic_progress_;
  std::atomic<bool> held_ = false;
  std::atomic<int> waiting_ = 0;
  std::vector<Engine*> engines_;
  RegionTable regions_;
  List<WaitObject, &WaitObject::armed_link> sleepers_;
  Use<EventQueue> events_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_DOMAIN_H_
