// XRCM_SEED and XRCM_SCHEDULES choose the first seed and how many are run. A single one prints its
// operations and faults.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <string>

#include "provider/simulation/rank.h"
#include "provider/simulation/schedule.h"

namespace xrcm::ofi::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSchedules = 300;
#else
constexpr uint64_t kSchedules = 10'000;
#endif

uint64_t NumberFromEnvironment(const char* name, uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

std::string replay_hint;

void PrintReplayHintAndDie(int signal) {
  std::ignore = write(STDERR_FILENO, replay_hint.data(), replay_hint.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

TEST(Schedules, KeepTheOrderDeliverOnceAndEndEveryOperation) {
  // Bazel sends SIGTERM to a test that hangs.
  for (const int signal : {SIGABRT, SIGSEGV, SIGTERM}) std::signal(signal, PrintReplayHintAndDie);
  const uint64_t first = NumberFromEnvironment("XRCM_SEED", 1);
  const uint64_t count = NumberFromEnvironment("XRCM_SCHEDULES", kSchedules);
  Coverage seen;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    replay_hint = "repeat with XRCM_SEED=" + std::to_string(seed) + " XRCM_SCHEDULES=1\n";
    ASSERT_NO_THROW(RunSchedule(seed, seen, /*verbose=*/count == 1)) << replay_hint;
  }
  std::cout << count << " schedules of " << seen.steps << " steps delivered " << seen.messages
            << " messages (" << seen.large_messages << " large); " << seen.failed_sends
            << " sends failed and " << seen.cancelled_sends << " were cancelled, through "
            << seen.cuts << " cuts, " << seen.repeats << " repeats, " << seen.overtakes
            << " races between rails, " << seen.stripes << " stripes, " << seen.moves_back
            << " moves back, " << seen.lost_devices << " lost devices, " << seen.stalls
            << " stalls and " << seen.deaths << " deaths\n";
  if (count < kSchedules) return;
  for (const uint64_t often : {seen.large_messages, seen.failed_sends, seen.cuts, seen.repeats}) {
    EXPECT_GT(often, count);
  }
  for (const uint64_t sometimes : {seen.cancelled_sends, seen.overtakes, seen.stalls, seen.deaths,
                                   seen.stripes, seen.moves_back, seen.lost_devices}) {
    EXPECT_GT(sometimes, count / 10);
  }
}

TEST(Schedules, AreFixedByTheirSeeds) {
  Coverage once, again;
  for (uint64_t seed = 1; seed <= 20; ++seed) RunSchedule(seed, once);
  for (uint64_t seed = 1; seed <= 20; ++seed) RunSchedule(seed, again);
  EXPECT_EQ(once.messages, again.messages);
  EXPECT_EQ(once.cuts, again.cuts);
  EXPECT_EQ(once.overtakes, again.overtakes);
}

// Two ranks on two rails, each of which carries one request at a time in each direction.
class TwoRanks : public testing::Test {
 protected:
  // Carries the request in flight from one rank to the other, and gives its packet.
  std::string CarryRequest(Rank& from, Rank& to) {
    from.messenger().Progress();
    FakeFabric::Wire& wire = fabric.WireBetween(from.host().ports[0], to.host().address.id);
    if (wire.in_flight.at(0).packet.size() == sizeof(Introduction) &&
        FieldAt<Header>(wire.in_flight[0].packet, 0).kind == kIntroductionKind) {
      fabric.ExecuteNext(wire);
      fabric.AcknowledgeNext(wire);
      from.messenger().Progress();
    }
    std::string packet = wire.in_flight.at(0).packet;
    fabric.ExecuteNext(wire);
    fabric.AcknowledgeNext(wire);
    to.messenger().Progress();
    from.messenger().Progress();
    return packet;
  }

  template <typename T>
  static T FieldAt(const std::string& packet, size_t offset) {
    T value = {};
    packet.copy(reinterpret_cast<char*>(&value), sizeof(value), offset);
    return value;
  }

  TimePoint now;
  const Messenger::Options options = {
      .channels = {.clock = [this] { return now; }, .timeout = std::chrono::hours(1)},
      .backlog_limit = 1024};
  FakeFabric fabric{{.rails = 2, .depth = 1, .connect_attempts = 0}};
  Ledger ledger{2, /*verbose=*/false};
  Rank left{fabric, ledger, options};
  Rank right{fabric, ledger, options};
};

TEST_F(TwoRanks, AnAckPassesTheMessagesThatWait) {
  for (int i = 0; i < 100; ++i) right.PostSend(ledger.AddSend({.from = 1, .to = 0}));
  CarryRequest(right, left);
  SendRecord& acked = ledger.AddSend({.from = 0, .to = 1, .flags = FI_DELIVERY_COMPLETE});
  left.PostSend(acked);
  CarryRequest(left, right);
  CarryRequest(right, left);  // The message that was in flight already.
  EXPECT_EQ(acked.ended_at, 0);
  CarryRequest(right, left);
  EXPECT_NE(acked.ended_at, 0);
}

TEST_F(TwoRanks, APeersDeathIsNoticedAfterAMoveToAnotherRailWithNothingToSend) {
  SendRecord& announced = ledger.AddSend({.to = 1, .size = kLargestMessage});
  left.PostSend(announced);
  CarryRequest(left, right);

  left.host().ports[0].link_up = false;
  SendRecord& refused = ledger.AddSend({.to = 1, .cancel_requested = true});
  left.PostSend(refused);
  left.messenger().Progress();
  left.messenger().Cancel(&refused);
  now += std::chrono::seconds(1);
  while (left.ProgressIfNeeded()) continue;
  FakeFabric::Wire& second = fabric.WireBetween(left.host().ports[1], right.host().address.id);
  ASSERT_TRUE(fabric.ExecuteNext(second) && fabric.AcknowledgeNext(second));  // The introduction.

  ledger.SetState(1, Ledger::RankState::kKilled);
  fabric.KillHost(right.host());
  while (left.ProgressIfNeeded()) continue;
  EXPECT_EQ(announced.code, FI_EHOSTUNREACH);
}

TEST_F(TwoRanks, AnAckCountsAlthoughTheNewsOfItsSendersEndComesFirst) {
  right.PostSend(ledger.AddSend({.from = 1, .to = 0}));
  CarryRequest(right, left);
  SendRecord& acked = ledger.AddSend({.to = 1, .flags = FI_DELIVERY_COMPLETE});
  left.PostSend(acked);
  CarryRequest(left, right);
  // The ack arrives behind more repeats than one poll takes.
  FakeFabric::Wire& back = fabric.WireBetween(right.host().ports[0], left.host().address.id);
  FakeFabric::Arrival repeat = {.packet = back.in_flight.at(0).packet};
  std::memset(repeat.packet.data() + offsetof(Header, sequence), 0, sizeof(Header::sequence));
  left.host().ports[0].inbox.assign(20, repeat);
  fabric.ExecuteNext(back);

  ledger.SetState(1, Ledger::RankState::kClosed);
  fabric.KillHost(right.host());
  while (left.ProgressIfNeeded()) continue;
  EXPECT_NE(acked.ended_at, 0);
  EXPECT_EQ(acked.code, 0);
}

TEST_F(TwoRanks, MoreCopiesThanMayBePulledAtOnceAllArrive) {
  left.host().refuses_to_pin = true;
  for (int i = 0; i < 50; ++i) {
    left.PostSend(ledger.AddSend({.to = 1, .size = kLargestMessage}));
    right.PostReceive(ledger.AddReceive({.rank = 1, .size = kLargestMessage}));
  }
  // Only the sender's first rail moves until all the envelopes are there.
  for (int i = 0; i < 50; ++i) CarryRequest(left, right);
  for (bool moved = true; std::exchange(moved, false);) {
    for (Rank* rank : {&left, &right}) {
      moved |= rank->ProgressIfNeeded();
      for (auto& [id, wire] : rank->host().ports[0].wires) {
        moved |= fabric.ExecuteNext(wire);
        moved |= fabric.AcknowledgeNext(wire);
      }
    }
  }
  EXPECT_NO_THROW(ledger.CheckEveryOperationEnded());
}

// The offsets and values are those of docs/wire-protocol.md.
TEST_F(TwoRanks, PacketsHaveTheirDocumentedLayout) {
  left.PostSend(ledger.AddSend({.to = 1, .tag = 7, .size = 5}));
  const std::string eager = CarryRequest(left, right);
  EXPECT_EQ(eager.size(), 32 + 5);
  EXPECT_EQ(FieldAt<uint64_t>(eager, 0), left.host().address.id);
  EXPECT_EQ(FieldAt<uint64_t>(eager, 8), 7);
  EXPECT_EQ(FieldAt<uint32_t>(eager, 24), 1);
  EXPECT_EQ(FieldAt<uint16_t>(eager, 28), 0);
  EXPECT_EQ(FieldAt<uint16_t>(eager, 30), 1 | 2);

  SendRecord& large = ledger.AddSend({.to = 1, .size = 16385});
  left.PostSend(large);
  const std::string rendezvous = CarryRequest(left, right);
  EXPECT_EQ(rendezvous.size(), 32 + 8 + 8 + 56);
  EXPECT_EQ(FieldAt<uint64_t>(rendezvous, 16), large.number);
  EXPECT_EQ(FieldAt<uint32_t>(rendezvous, 24), 2);
  EXPECT_EQ(FieldAt<uint16_t>(rendezvous, 28), 2);
  EXPECT_EQ(FieldAt<uint64_t>(rendezvous, 40), 16385);
  EXPECT_EQ(FieldAt<const char*>(rendezvous, 48), large.buffer.data());
  EXPECT_EQ(FieldAt<uint64_t>(rendezvous, 56), 16385);

  left.PostSend(ledger.AddSend({.to = 1, .size = 5, .flags = FI_DELIVERY_COMPLETE}));
  const std::string acked = CarryRequest(left, right);
  EXPECT_EQ(acked.size(), 32 + 8 + 5);
  EXPECT_EQ(FieldAt<uint16_t>(acked, 28), 1);
  const std::string ack = CarryRequest(right, left);
  EXPECT_EQ(ack.size(), 32);
  EXPECT_EQ(FieldAt<uint64_t>(ack, 8), FieldAt<uint64_t>(acked, 32));
  EXPECT_EQ(FieldAt<uint16_t>(ack, 28), 3);
}

TEST(ReorderBuffer, KeepsTheOrderWhereSequenceNumbersWrap) {
  ReorderBuffer arrivals;
  arrivals.AdvanceTo(UINT32_MAX - 2);
  arrivals.Hold(1, std::string_view("c"));
  arrivals.Hold(UINT32_MAX, std::string_view("a"));
  arrivals.Hold(0, std::string_view("b"));
  arrivals.Hold(0, std::string_view("b"));
  std::string released;
  const auto note = [&](Bytes packet) { released += packet[0]; };
  arrivals.Release(note);
  EXPECT_EQ(released, "");
  arrivals.AdvanceTo(UINT32_MAX - 1);
  arrivals.Release(note);
  EXPECT_EQ(released, "abc");
  EXPECT_LT(arrivals.DistanceTo(UINT32_MAX), 0);
}

}  // namespace
}  // namespace xrcm::ofi::simulation
