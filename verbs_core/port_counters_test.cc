#include "verbs_core/port_counters.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace xrcm::verbs {
namespace {

using Files = std::map<std::string, std::string>;

PortCounters ReadPortWith(const Files& files) {
  const std::filesystem::path port = std::filesystem::path(testing::TempDir()) / "port";
  std::filesystem::remove_all(port);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((port / name).parent_path());
    std::ofstream(port / name) << text;
  }
  return ReadPortCountersAt(port);
}

TEST(PortCountersTest, TakesErrorsFromBothFoldersAndNoOtherCounter) {
  const PortCounters read = ReadPortWith({{"counters/symbol_error", "65535\n"},
                                          {"counters/link_downed", "0\n"},
                                          {"counters/port_xmit_data", "7\n"},
                                          {"hw_counters/lifespan", "10\n"},
                                          {"hw_counters/out_of_buffer", "18446744073709551615\n"}});
  const std::map<std::string, uint64_t> expected = {
      {"symbol_error", 65535}, {"link_downed", 0}, {"out_of_buffer", UINT64_MAX}};
  EXPECT_EQ(read.errors, expected);
}

TEST(PortCountersTest, LeavesOutWhatIsNoNumber) {
  for (const char* text : {"N/A (no PMA)\n", "", "-1\n", "1x\n", "18446744073709551616\n"}) {
    EXPECT_TRUE(ReadPortWith({{"counters/symbol_error", text}}).errors.empty()) << text;
  }
  // Opening this works, and reading it fails, as with a counter whose command fails.
  EXPECT_TRUE(ReadPortWith({{"counters/symbol_error/x", "1\n"}}).errors.empty());
  EXPECT_TRUE(ReadPortWith({}).errors.empty());
}

TEST(PortCountersTest, ReadsWholeAndFractionalRates) {
  EXPECT_EQ(ReadPortWith({{"rate", "400 Gb/sec (4X NDR)\n"}}).rate_mbps, 400'000);
  EXPECT_EQ(ReadPortWith({{"rate", "2.5 Gb/sec (1X SDR)\n"}}).rate_mbps, 2500);
  for (const char* text : {"", "100\n", "-4 Gb/sec\n", "nan Gb/sec\n", "1e30 Gb/sec\n"}) {
    EXPECT_EQ(ReadPortWith({{"rate", text}}).rate_mbps, 0) << text;
  }
}

}  // namespace
}  // namespace xrcm::verbs
