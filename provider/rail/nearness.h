// How near an adapter is to the CPUs that a process may run on, from sysfs. Any thread.

#ifndef PROVIDER_RAIL_NEARNESS_H_
#define PROVIDER_RAIL_NEARNESS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace xrcm::ofi {

// Beyond any NUMA distance. It is also what a device gets that sysfs does not describe.
inline constexpr uint32_t kFarthest = 256;

// Those of the calling thread's affinity, in rising order.
std::vector<int> AllowedCpus();

// 0 if one of the CPUs is local to the device, and else the NUMA distance to the nearest of them.
// `device` is its directory in /sys/class/infiniband.
uint32_t DistanceToDevice(const std::string& device, std::span<const int> cpus,
                          const std::string& numa_nodes = "/sys/devices/system/node");

// Gives each rail its preference, where lower is better: the nearer first. Among equally near ones,
// processes with consecutive tickets start at consecutive rails.
std::vector<uint32_t> RankRails(std::span<const uint32_t> distances, uint32_t ticket);
// For a rail that opens later. It goes behind those that are as near.
uint32_t RankLateRail(uint32_t distance, size_t index);

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_NEARNESS_H_
