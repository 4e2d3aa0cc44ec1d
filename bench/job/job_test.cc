#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <map>
#include <random>
#include <set>

#include "bench/job/layout.h"
#include "bench/job/ledger.h"
#include "bench/job/message.h"

namespace xrcm::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Variables = std::map<std::string, std::string>;

Layout LayoutOf(const Variables& variables) {
  return Layout::Read([&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  });
}

std::string Refusal(const Variables& variables) {
  try {
    LayoutOf(variables);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(LayoutTest, RanksFillNodesInBlocks) {
  const Layout layout = LayoutOf(
      {{"XRCM_RANK", "2"}, {"XRCM_SIZE", "4"}, {"XRCM_NODES", "a,b"}, {"SLURM_PROCID", "0"}});
  EXPECT_THAT(layout.node_index, ElementsAre(0, 0, 1, 1));
  EXPECT_EQ(layout.Describe(layout.rank), "rank 2 on b");
  EXPECT_EQ(layout.local_rank, 0U);
}

TEST(LayoutTest, ReadsASlurmStepWithUnevenNodes) {
  const Layout layout = LayoutOf({{"SLURM_PROCID", "4"},
                                  {"SLURM_JOB_NODELIST", "n[001-100]"},
                                  {"SLURM_STEP_NODELIST", "n[009-010],gpu1"},
                                  {"SLURM_STEP_TASKS_PER_NODE", "2(x2),1"}});
  EXPECT_THAT(layout.nodes, ElementsAre("n009", "n010", "gpu1"));
  EXPECT_THAT(layout.node_index, ElementsAre(0, 0, 1, 1, 2));
}

// Rank 2 of `srun -N2 -n4 -m cyclic`, where the second node gave one CPU.
Variables CyclicStep(Variables changes = {}) {
  changes.insert({{"SLURM_PROCID", "2"},
                  {"SLURM_NODEID", "0"},
                  {"SLURM_LOCALID", "1"},
                  {"SLURM_DISTRIBUTION", "cyclic"},
                  {"SLURM_STEP_NODELIST", "a,b"},
                  {"SLURM_STEP_TASKS_PER_NODE", "3,1"}});
  return changes;
}

TEST(LayoutTest, OnlyTheDistributionOverNodesScattersRanks) {
  for (const char* blocks : {"", "block", "block:cyclic", "block,pack", "*:cyclic"}) {
    const Layout layout = LayoutOf(CyclicStep({{"SLURM_DISTRIBUTION", blocks}}));
    EXPECT_THAT(layout.node_index, ElementsAre(0, 0, 0, 1)) << blocks;
    EXPECT_EQ(layout.local_rank, 2U) << blocks;
  }
  for (const char* other : {"cyclic", "cyclic:block", "plane", "plane=2", "arbitrary"}) {
    EXPECT_TRUE(LayoutOf(CyclicStep({{"SLURM_DISTRIBUTION", other}})).scattered) << other;
  }
}

TEST(LayoutTest, AScatteredLayoutNamesNoNodeThatItWasNotTold) {
  Layout layout = LayoutOf(CyclicStep());
  EXPECT_EQ(layout.local_rank, 1U);
  EXPECT_EQ(layout.Describe(2), "rank 2 on a");
  EXPECT_EQ(layout.Describe(1), "rank 1");
  layout.Place(1, 1);
  EXPECT_EQ(layout.Describe(1), "rank 1 on b");
  EXPECT_THROW(layout.Place(1, 0), std::runtime_error);
  EXPECT_THROW(layout.Place(4, 0), std::runtime_error);
}

TEST(LayoutTest, ARefusalNamesTheVariable) {
  const auto xrcm = [](const char* rank, const char* size, const char* nodes) {
    return Refusal({{"XRCM_RANK", rank}, {"XRCM_SIZE", size}, {"XRCM_NODES", nodes}});
  };
  const auto slurm = [](const char* tasks) {
    return Refusal(
        {{"SLURM_PROCID", "0"}, {"SLURM_NODELIST", "a,b"}, {"SLURM_TASKS_PER_NODE", tasks}});
  };
  EXPECT_THAT(Refusal({}), HasSubstr("XRCM_RANK is not set"));
  EXPECT_THAT(xrcm("2", "2", "a"), HasSubstr("XRCM_RANK=\"2\": the job has only 2"));
  EXPECT_THAT(xrcm("-1", "2", "a"), HasSubstr("XRCM_RANK=\"-1\": expected a number"));
  EXPECT_THAT(xrcm("0", "3", "a,b"), HasSubstr("XRCM_SIZE=\"3\": expected a positive multiple"));
  EXPECT_THAT(xrcm("0", "0", "a"), HasSubstr("XRCM_SIZE"));
  EXPECT_THAT(xrcm("0", "2", ""), HasSubstr("XRCM_NODES"));
  EXPECT_THAT(xrcm("0", "2", "a,a"), HasSubstr("repeats"));
  EXPECT_THAT(slurm("2(x3)"), HasSubstr("counts for 2 nodes"));
  EXPECT_THAT(slurm("2(x)"), HasSubstr("expected a number"));
  EXPECT_THAT(slurm("999999(x999999)"), HasSubstr("more than"));
  EXPECT_THAT(Refusal(CyclicStep({{"SLURM_NODEID", "2"}})),
              HasSubstr("SLURM_NODEID=\"2\": the job has only 2 nodes"));
  EXPECT_THAT(Refusal(CyclicStep({{"SLURM_LOCALID", "3"}})),
              HasSubstr("SLURM_LOCALID=\"3\": the node has only 3 ranks"));
}

TEST(MessageTest, EveryFlippedBitIsNoticedAndSurvived) {
  std::array<std::byte, 21> payload;
  FillPattern(1, payload);
  std::array<std::byte, MessageBytes(payload.size())> buffer;
  Encode({.sequence = 7}, payload, buffer);
  ASSERT_FALSE(Decode(buffer).value().damaged);

  for (size_t bit = 0; bit < 8 * buffer.size(); ++bit) {
    auto flipped = buffer;
    flipped[bit / 8] ^= std::byte{1} << bit % 8;
    const Message message = Decode(flipped).value();
    EXPECT_TRUE(message.damaged);
    EXPECT_EQ(message.header.sequence, 7U);
    EXPECT_TRUE(std::ranges::equal(message.payload, payload));
  }
}

TEST(MessageTest, AnEmptyOrShortenedBufferIsNoMessage) {
  std::array<std::byte, MessageBytes(8)> buffer{};
  EXPECT_FALSE(Decode(buffer));
  Encode({}, std::array<std::byte, 8>{}, buffer);
  for (size_t size = 0; size < buffer.size(); ++size) {
    EXPECT_FALSE(Decode(std::span(buffer).first(size))) << size;
  }
}

TEST(LedgerTest, AgreesWithASetOfEveryNumberSeen) {
  std::mt19937 random(1);
  Ledger ledger;
  Counts counts;
  std::set<uint64_t> seen;
  uint64_t repeats = 0, late = 0;
  for (uint64_t step = 0; step < 5000; ++step) {
    const uint64_t sequence = step + random() % 12;
    ledger.Enter(sequence, counts);
    if (!seen.insert(sequence).second) {
      ++repeats;
    } else if (sequence != *seen.rbegin()) {
      ++late;
    }
    ASSERT_EQ(counts.received, seen.size());
    ASSERT_EQ(counts.lost, *seen.rbegin() + 1 - seen.size());
    ASSERT_EQ(counts.duplicated, repeats);
    ASSERT_EQ(counts.reordered, late);
  }
}

}  // namespace
}  // namespace xrcm::bench
