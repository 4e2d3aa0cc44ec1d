// The state of each rail's device and port, as last inspected. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_RAIL_STATUS_H_
#define DAEMON_CORE_ADMIN_RAIL_STATUS_H_

#include <functional>
#include <memory>
#include <vector>

#include "daemon/core/environment.h"

namespace xrcm::daemon {

class RailStatus {
 public:
  // Each inspection makes a new one, so comparing pointers tells two inspections apart.
  using Devices = std::shared_ptr<const v1::ListDevicesReply>;

  explicit RailStatus(Environment& env) : env_(env) {}

  const Devices& devices() const { return devices_; }
  // Runs `then` after an inspection that starts no earlier than now. All who ask while one is
  // running share the next.
  void Refresh(std::function<void()> then = {});

 private:
  void StartInspection();

  Environment& env_;
  Devices devices_ = std::make_shared<v1::ListDevicesReply>();
  std::vector<std::function<void()>> waiting_for_next_;
  bool inspecting_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_RAIL_STATUS_H_
