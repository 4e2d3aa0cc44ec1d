#include "provider/channel/fabric_pacer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace xrcm::ofi {
namespace {

using namespace std::chrono_literals;

class FabricPacerTest : public testing::Test {
 protected:
  // One poll, as the ChannelTable makes it. True if it left out the fabric.
  bool Poll(std::chrono::nanoseconds pause, bool local_work, bool fabric_work = false) {
    now_ += pause;
    const bool skips = pacer_.MaySkipFabric([this] { return now_; });
    if (!skips) pacer_.NoteFabricPoll(fabric_work);
    if (local_work) pacer_.NoteLocalWork();
    return skips;
  }

  FabricPacer pacer_;
  std::chrono::steady_clock::time_point now_{1s};
};

TEST_F(FabricPacerTest, ALocalPingPongPollsTheFabricEveryFewMicroseconds) {
  int fabric_polls = 0;
  for (int i = 0; i < 50'000; ++i) fabric_polls += Poll(20ns, i % 20 == 0) ? 0 : 1;
  EXPECT_GE(fabric_polls, 1ms / 5us);
  EXPECT_LE(fabric_polls, 1ms / 3us);
}

TEST_F(FabricPacerTest, TrafficBetweenNodesIsNeverLeftWaiting) {
  for (int i = 0; i < 1000; ++i) ASSERT_FALSE(Poll(20ns, false));
  for (int i = 0; i < 10'000; ++i) ASSERT_FALSE(Poll(20ns, i % 7 == 0, i % 500 == 0));
}

TEST_F(FabricPacerTest, ACallerThatPollsSeldomSoonReachesTheFabric) {
  std::mt19937 random(1);
  int slow_skips = 0;
  for (int i = 0; i < 100'000; ++i) {
    const bool slow = i / 100 % 2 == 0;
    const bool skipped = Poll(slow ? 1ms : 20ns, random() % (1 + i / 1000 % 10) == 0);
    slow_skips = slow && skipped ? slow_skips + 1 : 0;
    ASSERT_LE(slow_skips, 32);
  }
}

}  // namespace
}  // namespace xrcm::ofi
