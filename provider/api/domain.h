// A libfabric domain. Its one lock guards it and all its endpoints, queues, counters and address
// vectors, whatever threading level was asked for, since the progress thread uses them too.

#ifndef PROVIDER_API_DOMAIN_H_
#define PROVIDER_API_DOMAIN_H_

#include <rdma/fi_domain.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "provider/api/fabric.h"
#include "provider/common/process.h"
#include "provider/protocol/region_table.h"

namespace xrcm::ofi {

class Engine;

class Domain : public fid_domain, public Parent {
 public:
  using Fid = fid_domain;

  static int Open(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context);

  uint32_t api_version() const { return fabric_->api_version; }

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

  // These need the lock.
  void Add(Engine* engine) { engines_.push_back(engine); }
  void Remove(Engine* engine) { std::erase(engines_, engine); }
  const std::vector<Engine*>& engines() const { return engines_; }
  RegionTable& regions() { return regions_; }
  // Advances every endpoint that was added. True if any of them has failed.
  bool Progress();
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
  std::atomic<bool> held_ = false;
  std::atomic<int> waiting_ = 0;
  std::vector<Engine*> engines_;
  RegionTable regions_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_DOMAIN_H_
