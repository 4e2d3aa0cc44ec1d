// Keeps the metrics up to date. The Daemon owns it. Loop thread only.
#ifndef DAEMON_MONITOR_H_
#define DAEMON_MONITOR_H_

#include <optional>

#include "daemon/config/address.h"
#include "daemon/core/node.h"
#include "daemon/metrics/metrics.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"

namespace xrcm::daemon {

class Monitor {
 public:
  Monitor(Loop& loop, Node& node) : loop_(loop), node_(node) {}

  Metrics& metrics() { return metrics_; }

  // Serves the metrics at `address`. A failure is only logged, since jobs matter more than metrics.
  void Listen(const std::optional<Address>& address);
  // Looks at the rails now, and from time to time. `then` runs after the first look.
  void WatchRails(std::function<void()> then = {});
  // Call it when the core's state may have changed. The gauges are updated shortly afterwards.
  void NoteActivity();
  void CountEvent(const effect::Count& count);

 private:
  void UpdateGauges();

  Loop& loop_;
  Node& node_;
  Metrics metrics_;
  bool update_due_ = false;
  // Listen runs here, because stopping the old HTTP server waits for its threads.
  WorkerPool listener_{1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_MONITOR_H_
