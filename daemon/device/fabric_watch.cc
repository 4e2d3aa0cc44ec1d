#include "daemon/device/fabric_watch.h"

#include <utility>

namespace xrcm::daemon {

FabricWatch::FabricWatch(Loop& loop, verbs::Context context, uint32_t port,
                         std::function<void()> changed)
    : context_(std::move(context)), port_(port), changed_(std::move(changed)) {
  events_.emplace(loop, context_.async_fd(), [this] { ReadEvent(); });
}

void FabricWatch::ReadEvent() {
  const auto next = context_.NextEvent();
  if (next.ok() && !*next) return;
  if (!next.ok() || (*next)->type == IBV_EVENT_DEVICE_FATAL) {
    events_.reset();
    // A driver that cannot take contexts away waits for this before it unloads.
    context_ = {};
  } else if ((*next)->port != port_) {
    return;
  }
  changed_();
}

}  // namespace xrcm::daemon
