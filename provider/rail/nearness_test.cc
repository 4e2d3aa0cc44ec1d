#include "provider/rail/nearness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace xrcm::ofi {
namespace {

// Two sockets of two NUMA nodes each, with a hole in the nodes' numbers. Adapter "a" is on node 0.
class Sysfs : public testing::Test {
 protected:
  Sysfs() {
    Write("nodes/online", "0-2,4");
    Write("nodes/node0/cpulist", "0-3,16-19");
    Write("nodes/node1/cpulist", "4-7");
    Write("nodes/node2/cpulist", "8-11");
    Write("nodes/node4/cpulist", "12-15");
    Write("nodes/node0/distance", "10 12 32 33");
    Write("a/device/local_cpulist", "0-3,16-19");
    Write("a/device/numa_node", "0");
  }

  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << "\n";
  }
  uint32_t Distance(const std::string& device, const std::vector<int>& cpus) const {
    return DistanceToDevice(root / device, cpus, root / "nodes");
  }

  const std::filesystem::path root = std::filesystem::path(testing::TempDir()) / "sysfs";
};

TEST_F(Sysfs, OneLocalCpuMakesADeviceNearest) {
  EXPECT_EQ(Distance("a", {17}), 0);
  EXPECT_EQ(Distance("a", {3, 4, 12}), 0);
}

TEST_F(Sysfs, OtherwiseTheNearestNumaNodeCounts) {
  EXPECT_EQ(Distance("a", {5}), 12);
  EXPECT_EQ(Distance("a", {15}), 33);
  EXPECT_EQ(Distance("a", {8, 15}), 32);
}

TEST_F(Sysfs, ADeviceWithoutAPlaceIsFarthest) {
  Write("b/device/local_cpulist", "");
  Write("b/device/numa_node", "-1");
  EXPECT_EQ(Distance("b", {0}), kFarthest);
  EXPECT_EQ(Distance("missing", {0}), kFarthest);
}

TEST(RankRails, ConsecutiveTicketsSpreadOverTheNearest) {
  const std::vector<uint32_t> distances = {32, 0, 0, 32, 0};
  std::vector<int> takers(distances.size());
  for (uint32_t ticket = 1U << 31; ticket < (1U << 31) + 12; ++ticket) {
    const std::vector<uint32_t> preferences = RankRails(distances, ticket);
    ++takers[std::ranges::min_element(preferences) - preferences.begin()];
    EXPECT_LT(std::max({preferences[1], preferences[2], preferences[4]}), RankLateRail(0, 0));
    EXPECT_LT(RankLateRail(0, 7), std::min(preferences[0], preferences[3]));
  }
  EXPECT_EQ(takers, std::vector({0, 4, 4, 0, 4}));
}

}  // namespace
}  // namespace xrcm::ofi
