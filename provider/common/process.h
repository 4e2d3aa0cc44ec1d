// What the provider needs in order to live in someone else's process: threads that take no signals,
// and state that a forked child does not share with its parent. Any thread.

#ifndef PROVIDER_COMMON_PROCESS_H_
#define PROVIDER_COMMON_PROCESS_H_

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "base/thread.h"

namespace xrcm::ofi {

// An environment variable's value. Empty if it is not set.
std::string_view ReadVariable(const char* name);

// Makes ProcessStamp notice forks from now on. Returns 0 or an errno.
int WatchForks();

// Remembers the process in which it was made.
class ProcessStamp {
 public:
  // True in the child of a fork. The object that holds this stamp is then unusable: its threads and
  // device objects belong to the parent, and a lock that was held at the fork is never released.
  bool inherited() const { return forks_at_creation_ != forks_; }

 private:
  friend int WatchForks();

  // Written only in a new child, which has a single thread.
  static inline uint32_t forks_ = 0;
  const uint32_t forks_at_creation_ = forks_;
};

// This process's one T, which is made on first use. A forked child gets a new one. None is ever
// destroyed, since its thread may run until the process's last moment.
template <typename T>
T& InstanceForProcess() {
  struct Instance {
    T value;
    ProcessStamp stamp;
    Instance* parents = nullptr;  // Keeps the inherited instance reachable, for leak checkers.
  };
  // No lock, because a fork could leave it held.
  static constinit std::atomic<Instance*> current = nullptr;
  Instance* instance = current;
  while (instance == nullptr || instance->stamp.inherited()) {
    auto fresh = std::make_unique<Instance>();
    fresh->parents = instance;
    if (current.compare_exchange_strong(instance, fresh.get())) instance = fresh.release();
  }
  return instance->value;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_PROCESS_H_
