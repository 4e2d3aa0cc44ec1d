#include "provider/rail/nearness.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "provider/memory/region.h"

namespace xrcm::ofi {
namespace {

constexpr int kMostCpus = 8192;  // Linux's largest NR_CPUS.
constexpr uint32_t kPreferencesPerDistance = 2 * kMaxRails;

// Reads a list such as "0-3,8", or numbers with spaces between them. Empty if there is no file.
std::vector<int> ReadNumbers(const std::string& path) {
  std::ifstream file(path);
  std::vector<int> numbers;
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (; first <= std::min(last, kMostCpus); ++first) numbers.push_back(first);
  }
  return numbers;
}

bool ListsAny(const std::string& path, std::span<const int> cpus) {
  return std::ranges::any_of(ReadNumbers(path),
                             [&](int cpu) { return std::ranges::binary_search(cpus, cpu); });
}

}  // namespace

std::vector<int> AllowedCpus() {
  cpu_set_t set[kMostCpus / CPU_SETSIZE];
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof(set), set) != 0) return cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(set), set)) cpus.push_back(cpu);
  }
  return cpus;
}

uint32_t DistanceToDevice(const std::string& device, std::span<const int> cpus,
                          const std::string& numa_nodes) {
  if (ListsAny(device + "/device/local_cpulist", cpus)) return 0;
  const std::vector<int> home = ReadNumbers(device + "/device/numa_node");
  if (home.empty() || home.front() < 0) return kFarthest;
  const auto directory = [&](int node) { return numa_nodes + "/node" + std::to_string(node); };
  // A node's `distance` has an entry for each node that is online.
  const std::vector<int> nodes = ReadNumbers(numa_nodes + "/online");
  const std::vector<int> distances = ReadNumbers(directory(home.front()) + "/distance");
  uint32_t least = kFarthest;
  for (size_t i = 0; i < std::min(nodes.size(), distances.size()); ++i) {
    if (ListsAny(directory(nodes[i]) + "/cpulist", cpus)) {
      least = std::min(least, static_cast<uint32_t>(distances[i]));
    }
  }
  return least;
}

std::vector<uint32_t> RankRails(std::span<const uint32_t> distances, uint32_t ticket) {
  std::vector<uint32_t> preferences;
  for (auto rail = distances.begin(); rail != distances.end(); ++rail) {
    const auto equals = static_cast<uint32_t>(std::ranges::count(distances, *rail));
    const auto place = static_cast<uint32_t>(std::count(distances.begin(), rail, *rail));
    preferences.push_back(*rail * kPreferencesPerDistance +
                          (place + equals - ticket % equals) % equals);
  }
  return preferences;
}

uint32_t RankLateRail(uint32_t distance, size_t index) {
  return distance * kPreferencesPerDistance + kMaxRails + index;
}

}  // namespace xrcm::ofi
