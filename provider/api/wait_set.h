// A wait set: one wait object for several queues and counters, of any domains. Also fi_trywait,
// which takes all of these. Any thread.

#ifndef PROVIDER_API_WAIT_SET_H_
#define PROVIDER_API_WAIT_SET_H_

#include <rdma/fi_eq.h>

#include <mutex>
#include <vector>

#include "provider/api/fabric.h"
#include "provider/api/wait_object.h"

namespace xrcm::ofi {

class WaitSet : public fid_wait, public Parent {
 public:
  using Fid = fid_wait;

  static int Open(fid_fabric* fabric, fi_wait_attr* attr, fid_wait** out);

  // Call these without the member's lock.
  void Add(struct fid& member);
  void Remove(struct fid& member);

  WaitObject& wait_object() { return wait_; }
  int Control(int command, void* argument) { return wait_.Control(command, argument); }
  // Arms every member. -FI_EAGAIN if one has news instead.
  int ArmUnlessReady();

 private:
  explicit WaitSet(Fabric* fabric);

  static int Wait(fid_wait* set, int timeout_ms);

  const Use<Fabric> fabric_;
  std::mutex mutex_;  // Taken before a member's lock.
  std::vector<struct fid*> members_;
  WaitObject wait_;
};

// fi_trywait.
int TryWait(fid_fabric* fabric, fid** objects, int count);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_WAIT_SET_H_
