// Looks at the device and port of each rail, for the health check, the device list and the metrics.
// One thread, which may block.
#ifndef DAEMON_DEVICE_INSPECTOR_H_
#define DAEMON_DEVICE_INSPECTOR_H_

#include <map>
#include <string>
#include <vector>

#include "daemon/device/port_monitor.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/result.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

class Inspector {
 public:
  // One entry for each rail, with an error if the rail cannot serve.
  v1::ListDevicesReply InspectRails(const std::vector<verbs::RailSpec>& rails);
  // The configuration need not name a rail's device. Remembering it lets an error say which device
  // has gone.
  void NoteDevice(const std::string& rail, const std::string& device) {
    last_device_[rail] = device;
  }

 private:
  Result<v1::DeviceInfo> InspectRail(const verbs::RailSpec& rail);
  Error WithLastDevice(const verbs::RailSpec& rail, Error error) const;

  bool store_takes_devices_ = true;
  std::map<std::string, bool> can_adopt_;           // By device.
  std::map<std::string, std::string> last_device_;  // By rail.
  PortMonitor ports_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_INSPECTOR_H_
