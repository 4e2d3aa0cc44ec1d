// Keeps the metrics up to date. Loop thread only.
#ifndef DAEMON_MONITOR_H_
#define DAEMON_MONITOR_H_

#include <optional>

#include "daemon/config/address.h"
#include "daemon/core/node.h"
#include "daemon/metrics/metrics.h"
#include "daemon/system/worker_pool.h"

namespace xrcm::daemon {

class Monitor {
 public:
  explicit Monitor(Node& node) : node_(node) {}

  Metrics& metrics() { return metrics_; }

  // A failure is logged: jobs matter more than their metrics.
  void Listen(const std::optional<Address>& address);
  // Looks at the rails now, and from time to time. `then` runs after the first look.
  void WatchRails(std::function<void()> then = {});
  // Call it when something may have happened. The gauges follow shortly.
  void NoteActivity();
  void Count(const effect::Count& count);

 private:
  void UpdateGauges();

  Node& node_;
  Metrics metrics_;
  bool update_due_ = false;
  // Stopping a server waits for its threads.
  WorkerPool listener_{1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_MONITOR_H_
