#include "daemon/device/inspector.h"

#include "base/try.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "daemon/device/verbs_convert.h"
#include "daemon/system/systemd.h"
#include "verbs_core/port.h"

namespace xrcm::daemon {

v1::ListDevicesReply Inspector::InspectRails(const std::vector<verbs::RailSpec>& rails) {
  v1::ListDevicesReply reply;
  for (const verbs::RailSpec& rail : rails) {
    v1::DeviceInfo& info = *reply.add_devices();
    if (Result<v1::DeviceInfo> found = InspectRail(rail); found.ok()) {
      info = *std::move(found);
    } else {
      info.mutable_port()->set_rail(rail.name);
      *info.mutable_error() = ToProto(WithLastDevice(rail, found.error()));
    }
    ports_.AddCounters(rail, info);
  }
  return reply;
}

Result<v1::DeviceInfo> Inspector::InspectRail(const verbs::RailSpec& rail) {
  XRCM_ASSIGN_OR_RETURN(const verbs::Port port, verbs::ChoosePort(rail));
  NoteDevice(rail.name, port.device);
  // A store that has refused a device is tried again, so that the check sees a remedy work.
  if (!can_adopt_.contains(port.device) || !store_takes_devices_) {
    XRCM_ASSIGN_OR_RETURN(const verbs::Context context, verbs::Context::Open(port.device));
    XRCM_ASSIGN_OR_RETURN(const bool can_adopt, context.CanAdopt());
    XRCM_ASSIGN_OR_RETURN(store_takes_devices_, TryStore(context.cmd_fd()));
    can_adopt_[port.device] = can_adopt;
  }
  v1::DeviceInfo info;
  *info.mutable_port() = ToProto(rail.name, port);
  info.set_max_qp(port.max_qp);
  info.set_can_adopt(can_adopt_[port.device]);
  return info;
}

Error Inspector::WithLastDevice(const verbs::RailSpec& rail, Error error) const {
  const auto last = last_device_.find(rail.name);
  if (!rail.device.empty() || last == last_device_.end()) return error;
  if (verbs::Context::Open(last->second).code() != ENODEV) return error;
  return {ENODEV, StrCat(last->second, " has gone from ", error.message)};
}

}  // namespace xrcm::daemon
