// Reports the events of one port that can outdate its routes: a new subnet manager or its sweep, a
// new address or partition, a link that goes down. It has a verbs context of its own, so it goes on
// between jobs. The Executor owns one for each rail. Loop thread only.
#ifndef DAEMON_DEVICE_FABRIC_WATCH_H_
#define DAEMON_DEVICE_FABRIC_WATCH_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "daemon/system/loop.h"
#include "verbs_core/context.h"
#include "verbs_core/rail_spec.h"

namespace xrcm::daemon {

class FabricWatch {
 public:
  // `changed` is also called when the device goes.
  FabricWatch(Loop& loop, verbs::Context context, uint32_t port, std::function<void()> changed);

  // False once the device has gone.
  bool running() const { return events_.has_value(); }
  bool Watches(const verbs::RailSpec& rail) const {
    return running() && rail.device == context_.name() && rail.port == port_;
  }

 private:
  void ReadEvent();

  verbs::Context context_;
  const uint32_t port_;
  const std::function<void()> changed_;
  std::optional<Loop::Watch> events_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_FABRIC_WATCH_H_
