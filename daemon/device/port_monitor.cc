#include "daemon/device/port_monitor.h"

namespace xrcm::daemon {
namespace {

// Each rank of a starting job asks for an inspection, and must not wait for twenty commands to the
// firmware each time.
constexpr std::chrono::seconds kLifeOfReading(1);

}  // namespace

void PortMonitor::AddCounters(const verbs::RailSpec& rail, v1::DeviceInfo& info) {
  Reading& reading = readings_[rail.name];
  const v1::Port& port = info.port();
  if (!info.has_error()) {
    if (reading.device != port.device() || reading.port != port.port_num()) {
      reading = {.device = port.device(), .port = static_cast<uint8_t>(port.port_num())};
    }
  } else if (reading.device.empty() || (!rail.device.empty() && rail.device != reading.device)) {
    reading = {.device = rail.device, .port = static_cast<uint8_t>(rail.port != 0 ? rail.port : 1)};
  }
  if (const auto now = std::chrono::steady_clock::now(); now >= reading.good_until) {
    reading.counters = verbs::ReadPortCounters(reading.device, reading.port);
    reading.good_until = now + kLifeOfReading;
  }
  // A port that is down states a rate too, which means nothing.
  if (!info.has_error()) info.set_rate_mbps(reading.counters.rate_mbps);
  info.mutable_error_counters()->insert(reading.counters.errors.begin(),
                                        reading.counters.errors.end());
}

}  // namespace xrcm::daemon
