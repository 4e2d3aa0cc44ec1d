// A lock for the data path, where it is seldom contended. Any thread may use it.

#ifndef SIM_SOFTHCA_LIB_SPIN_LOCK_H_
#define SIM_SOFTHCA_LIB_SPIN_LOCK_H_

#include <sched.h>

#include <atomic>

namespace softhca {

class SpinLock {
 public:
  void lock() {
    // A simulated cluster has more threads than cores, so the holder may well need this core.
    while (held_.exchange(true, std::memory_order_acquire)) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_SPIN_LOCK_H_
