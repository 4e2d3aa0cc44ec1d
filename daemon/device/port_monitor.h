// Adds a port's rate and error counters to what is known of its rail. The Inspector owns it. One
// thread, which may block.
#ifndef DAEMON_DEVICE_PORT_MONITOR_H_
#define DAEMON_DEVICE_PORT_MONITOR_H_

#include <chrono>
#include <map>
#include <string>

#include "verbs_core/port_counters.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

class PortMonitor {
 public:
  // `info` is what the inspection of `rail` has found. If that is an error, the counters are those
  // of the port that the rail last had, since they may tell why it is down.
  void AddCounters(const verbs::RailSpec& rail, v1::DeviceInfo& info);

 private:
  struct Reading {
    std::string device;
    uint8_t port = 0;
    std::chrono::steady_clock::time_point good_until;
    verbs::PortCounters counters;
  };

  std::map<std::string, Reading> readings_;  // By rail.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_PORT_MONITOR_H_
