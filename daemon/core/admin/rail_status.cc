#include "daemon/core/admin/rail_status.h"

#include <string>
#include <utility>

namespace xrcm::daemon {
namespace {

std::vector<std::string> ListErrors(const v1::ListDevicesReply& rails) {
  std::vector<std::string> errors;
  for (const v1::DeviceInfo& device : rails.devices()) {
    if (device.has_error()) errors.push_back(device.error().message());
  }
  return errors;
}

}  // namespace

void RailStatus::Refresh(std::function<void()> then) {
  waiting_for_next_.push_back(std::move(then));
  StartInspection();
}

void RailStatus::StartInspection() {
  if (waiting_for_next_.empty() || std::exchange(inspecting_, true)) return;
  env_.RunJob("", {}, job::InspectRails{},
              [this, waiting = std::exchange(waiting_for_next_, {})](const auto& found) {
                if (const auto errors = ListErrors(*found); errors != ListErrors(*devices_)) {
                  for (const std::string& error : errors)
                    env_.Log(Severity::kWarning, "rail", error);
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
