// A libfabric domain. Its one lock guards it and all its endpoints, queues, counters and address
// vectors, whatever threading level was asked for, since each endpoint has a thread of its own too.

#ifndef PROVIDER_DOMAIN_H_
#define PROVIDER_DOMAIN_H_

#include <rdma/fi_domain.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "provider/fabric.h"

namespace xrcm::ofi {

class Messenger;

class Domain : public fid_domain, public Parent {
 public:
  using Fid = fid_domain;

  static int Open(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context);

  uint32_t api_version() const { return fabric_->api_version; }

  // Waiters poll, so that a call pays for one atomic instruction where a mutex takes two.
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      WaitForLock();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

  // With the lock. Progress advances every endpoint that was added; it returns 0 or the failure.
  void Add(Messenger* endpoint) { endpoints_.push_back(endpoint); }
  void Remove(Messenger* endpoint) { std::erase(endpoints_, endpoint); }
  int Progress();

  // Without the lock, after a poll that found nothing. The lock is not fair, so a thread that
  // polls in a loop would otherwise starve one that wants to send.
  void GiveWay() const;

 private:
  Domain(Fabric* fabric, void* context);
  void WaitForLock();

  const Use<Fabric> fabric_;
  const bool always_yield_;
  std::atomic<bool> held_ = false;
  std::atomic<int> waiting_ = 0;
  std::vector<Messenger*> endpoints_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_DOMAIN_H_
