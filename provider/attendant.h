// The thread that makes an endpoint's progress when others depend on it and the application is
// busy elsewhere: when its receive buffers run low, which would stall the senders' traffic to the
// whole node, and when sends wait in a backlog. Otherwise it sleeps.

#ifndef PROVIDER_ATTENDANT_H_
#define PROVIDER_ATTENDANT_H_

#include <atomic>
#include <functional>
#include <thread>
#include <utility>

#include "provider/domain.h"

namespace xrcm::ofi {

class Attendant {
 public:
  enum class Next { kAtOnce, kSoon, kOnEvent, kNever };

  // Calls `step` with the domain's lock, when `event_fd` is readable and as `step` asks.
  Attendant(Domain& domain, int event_fd, std::function<Next()> step);
  Attendant(const Attendant&) = delete;
  Attendant& operator=(const Attendant&) = delete;
  // Without the lock.
  ~Attendant();

  // With the lock: there will be a step soon.
  void Alert() {
    if (std::exchange(asleep_, false)) Wake();
  }

 private:
  void Run();
  void Wake() const;

  Domain& domain_;
  const int event_fd_;
  const std::function<Next()> step_;
  int wake_fd_ = -1;
  bool asleep_ = true;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_ATTENDANT_H_
