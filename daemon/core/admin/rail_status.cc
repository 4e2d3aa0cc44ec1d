#include "daemon/core/admin/rail_status.h"

#include <utility>

namespace xrcm::daemon {

void RailStatus::Refresh(std::function<void()> then) {
  waiting_for_next_.push_back(std::move(then));
  StartInspection();
}

void RailStatus::StartInspection() {
  if (waiting_for_next_.empty() || std::exchange(inspecting_, true)) return;
  env_.RunJob("", {}, job::InspectRails{},
              [this, waiting = std::exchange(waiting_for_next_, {})](const auto& found) {
                if (found->SerializeAsString() != devices_->SerializeAsString()) {
                  for (const v1::DeviceInfo& device : found->devices()) {
                    if (!device.has_error()) continue;
                    env_.Log(Severity::kWarning, "rail", device.error().message());
                  }
                }
                devices_ = std::make_shared<v1::ListDevicesReply>(*found);
                for (const auto& then : waiting) {
                  if (then) then();
                }
                inspecting_ = false;
                StartInspection();
              });
}

}  // namespace xrcm::daemon
