#include "verbs_core/port_counters.h"

#include <infiniband/verbs.h>

#include <charconv>
#include <cmath>
#include <fstream>
#include <memory>
#include <optional>

namespace xrcm::verbs {
namespace {

// In counters/: the errors among InfiniBand's standard PortCounters. They have 4 to 16 bits, and
// stop at their largest value.
constexpr const char* kLinkErrors[] = {
    "symbol_error",
    "link_error_recovery",
    "link_downed",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_discards",
    "port_xmit_constraint_errors",
    "port_rcv_constraint_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
};

// In hw_counters/, where each driver has names of its own. These are mlx5's, and count for all QPs
// of the port.
constexpr const char* kTransportErrors[] = {
    "out_of_buffer",         "out_of_sequence",          "duplicate_request",
    "rnr_nak_retry_err",     "packet_seq_err",           "implied_nak_seq_err",
    "local_ack_timeout_err", "req_remote_access_errors", "req_remote_invalid_request",
};

// Empty if the file is missing or the read fails.
std::string ReadLine(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// Older kernels give "N/A (no PMA)" for a port without counters, such as a virtual function's.
std::optional<uint64_t> ReadCounter(const std::string& path) {
  const std::string line = ReadLine(path);
  const char* const end = line.data() + line.size();
  uint64_t value = 0;
  const auto [stop, error] = std::from_chars(line.data(), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

// The file reads like "100 Gb/sec (4X EDR)" or "2.5 Gb/sec (1X SDR)".
uint64_t ReadRate(const std::string& path) {
  constexpr double kMostGigabits = 1e9;
  const std::string line = ReadLine(path);
  double gigabits = 0;
  const char* const unit = std::from_chars(line.data(), line.data() + line.size(), gigabits).ptr;
  const bool valid =
      std::string_view(unit).starts_with(" Gb/sec") && gigabits > 0 && gigabits < kMostGigabits;
  return valid ? std::llround(gigabits * 1000) : 0;
}

}  // namespace

PortCounters ReadPortCountersAt(const std::string& directory) {
  PortCounters counters{.rate_mbps = ReadRate(directory + "/rate")};
  const auto read = [&](const std::string& folder, const auto& names) {
    for (const char* name : names) {
      if (const std::optional<uint64_t> value = ReadCounter(folder + name)) {
        counters.errors[name] = *value;
      }
    }
  };
  read(directory + "/counters/", kLinkErrors);
  read(directory + "/hw_counters/", kTransportErrors);
  return counters;
}

PortCounters ReadPortCounters(const std::string& device, uint8_t port) {
  int count = 0;
  const std::unique_ptr<ibv_device*[], void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                    ibv_free_device_list);
  for (int i = 0; list && i < count; ++i) {
    if (device != ibv_get_device_name(list[i])) continue;
    return ReadPortCountersAt(std::string(list[i]->ibdev_path) + "/ports/" + std::to_string(port));
  }
  return {};
}

}  // namespace xrcm::verbs
