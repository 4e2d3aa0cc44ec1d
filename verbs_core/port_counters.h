// A port's rate and error counters, from sysfs. Any thread. A read of a counter is a command to the
// adapter's firmware, so the call may block for some milliseconds.
#ifndef VERBS_CORE_PORT_COUNTERS_H_
#define VERBS_CORE_PORT_COUNTERS_H_

#include <cstdint>
#include <map>
#include <string>

namespace xrcm::verbs {

// Whatever a device lacks, or will not tell, is left out.
struct PortCounters {
  uint64_t rate_mbps = 0;  // The link's signalling rate.
  // By the file's name. The names come from a fixed list, so there are at most a few dozen.
  std::map<std::string, uint64_t> errors;
};

PortCounters ReadPortCounters(const std::string& device, uint8_t port);
// `directory` is such as /sys/class/infiniband/mlx5_0/ports/1.
PortCounters ReadPortCountersAt(const std::string& directory);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_PORT_COUNTERS_H_
