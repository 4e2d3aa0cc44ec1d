// What the channels do at their ticks, with a clock that the test moves.
#include <gtest/gtest.h>

#include "provider/simulation/rank.h"

namespace xrcm::ofi::simulation {
namespace {

using namespace std::chrono_literals;

constexpr int kMostRanks = 101;

class Channels : public testing::Test {
 protected:
  explicit Channels(size_t rails = 1)
      : fabric({.rails = rails, .depth = 8, .connect_attempts = 0}) {
    ledger.AllowFailures();
    AddRank();
    AddRank();
  }

  Rank& AddRank() { return ranks.emplace_back(fabric, ledger, options); }
  int AddRankOn(std::vector<size_t> rails) {
    ranks.emplace_back(fabric, ledger, options, std::move(rails));
    return static_cast<int>(ranks.size()) - 1;
  }
  FakeFabric::Port& PortOf(int rank, size_t rail = 0) { return ranks[rank].host().ports[rail]; }
  FakeFabric::Wire& WireTo(int rank) { return fabric.WireBetween(PortOf(0), rank + 1); }

  SendRecord& Send(const SendRecord& record) {
    SendRecord& send = ledger.AddSend(record);
    ranks[send.from].PostSend(send);
    return send;
  }
  void Receive(int rank) {
    ranks[rank].PostReceive(ledger.AddReceive({.rank = rank, .size = kLargestMessage}));
  }
  void Kill(int rank) {
    ledger.SetState(rank, Ledger::RankState::kKilled);
    fabric.KillHost(ranks[rank].host());
  }

  // Whether a message gets there, and its ack back.
  bool Exchanges(int from, int to) {
    const SendRecord& send = Send({.from = from, .to = to, .flags = FI_DELIVERY_COMPLETE});
    RunFor(3s);
    return send.ended_at != 0 && send.code == 0;
  }

  // Each rank gets only the ticks and the polls that it asks for.
  void RunFor(std::chrono::milliseconds duration) {
    for (const TimePoint end = now + duration; now < end; now += 20ms) {
      for (int index = 0; index < static_cast<int>(ranks.size()); ++index) {
        if (ledger.HasLeft(index) || index == stopped) continue;
        ranks[index].ProgressIfNeeded();
        Messenger& messenger = ranks[index].messenger();
        if (messenger.tick_period() != kNoTicks &&
            now - last_tick[index] >= messenger.tick_period()) {
          last_tick[index] = now;
          ++ticks[index];
          messenger.Tick();
        }
        for (FakeFabric::Port& port : ranks[index].host().ports) {
          for (auto& [id, wire] : port.wires) {
            while (fabric.ExecuteNext(wire)) fabric.AcknowledgeNext(wire);
          }
        }
      }
    }
  }

  TimePoint now;
  const Messenger::Options options = {
      .channels = {.clock = [this] { return now; }, .timeout = 20s, .remembered_gone_peers = 2},
      .backlog_limit = 1024};
  FakeFabric fabric;
  Ledger ledger{kMostRanks, /*verbose=*/false};
  std::deque<Rank> ranks;
  int stopped = -1;  // The rank that does not run.
  TimePoint last_tick[kMostRanks];
  int ticks[kMostRanks] = {};
};

TEST_F(Channels, AskForNoTicksOnceTheyAreIdle) {
  Send({.to = 1});
  RunFor(3s);
  EXPECT_EQ(ranks[0].messenger().tick_period(), kNoTicks);
  EXPECT_EQ(ranks[1].messenger().tick_period(), kNoTicks);
}

TEST_F(Channels, WaitForASlowReceiverForEverAndSeldomWake) {
  const SendRecord& large = Send({.to = 1, .size = kLargestMessage});
  RunFor(1s);
  PortOf(1).out_of_buffers = true;
  RunFor(100s);
  EXPECT_EQ(large.ended_at, 0);
  EXPECT_LT(ticks[0], 100);
  PortOf(1).out_of_buffers = false;
  Receive(1);
  RunFor(1s);
  EXPECT_NE(large.ended_at, 0);
  EXPECT_EQ(large.code, 0);
}

TEST_F(Channels, FailAWaitForAPeerThatIsOutOfReachAtTheTimeout) {
  const SendRecord& large = Send({.to = 1, .size = kLargestMessage});
  RunFor(1s);
  PortOf(1).link_up = false;
  RunFor(20s);
  EXPECT_EQ(large.ended_at, 0);
  RunFor(6s);
  EXPECT_EQ(large.code, FI_ETIMEDOUT);
}

TEST_F(Channels, IntroduceTheSenderAgainAfterAFirstPacketThatFailed) {
  PortOf(1).link_up = false;
  const SendRecord& lost = Send({.to = 1});
  RunFor(21s);
  ASSERT_EQ(lost.code, FI_ETIMEDOUT);
  PortOf(1).link_up = true;
  const SendRecord& acked = Send({.to = 1, .flags = FI_DELIVERY_COMPLETE});
  RunFor(1s);
  EXPECT_NE(acked.ended_at, 0);
  EXPECT_EQ(acked.code, 0);
}

TEST_F(Channels, LeaveAStallAloneUntilItDelaysAnotherPeerAndThenTryRarely) {
  PortOf(1).out_of_buffers = true;
  for (int i = 0; i < 20; ++i) Send({.to = 1});
  RunFor(5s);
  EXPECT_EQ(WireTo(1).cuts_by_sender, 0);

  WireTo(1).room_taken = 1;
  RunFor(140ms);
  EXPECT_EQ(WireTo(1).cuts_by_sender, 1);
  for (int i = 0; i < 600; ++i) {
    RunFor(100ms);
    ASSERT_LE(WireTo(1).in_flight.size(), 1);
  }
  EXPECT_LT(WireTo(1).cuts_by_sender, 25);

  PortOf(1).out_of_buffers = false;
  RunFor(4s);
  for (const SendRecord& send : ledger.sends()) {
    EXPECT_NE(send.ended_at, 0);
    EXPECT_EQ(send.code, 0);
  }
}

TEST_F(Channels, TimeOutOnAFailedFabricThatLookedLikeAStall) {
  PortOf(1).out_of_buffers = true;
  WireTo(1).room_taken = 1;
  const SendRecord& send = Send({.to = 1});
  RunFor(2s);
  ASSERT_GT(WireTo(1).cuts_by_sender, 0);
  PortOf(1).link_up = false;
  RunFor(25s);
  EXPECT_EQ(send.code, FI_ETIMEDOUT);
}

TEST_F(Channels, AreForgottenOnceTheirPeersHaveGone) {
  for (int client = 1; client < kMostRanks; ++client) {
    if (client != 1) AddRank();
    Send({.from = client, .to = 0});
    Receive(0);
    if (client % 3 == 0) Send({.to = client});
    // Some end before the server has begun to watch them.
    RunFor(client % 2 == 0 ? 100ms : 2500ms);
    Kill(client);
  }
  RunFor(3s);
  EXPECT_EQ(ranks[0].messenger().peer_count(), options.channels.remembered_gone_peers);

  const SendRecord& late = Send({.to = 1});
  RunFor(1s);
  EXPECT_EQ(late.code, FI_EHOSTUNREACH);
}

TEST_F(Channels, StayWhileAMessageOfTheirPeerIsUnexpected) {
  const SendRecord& early = Send({.from = 1, .to = 0, .tagged = false, .size = 100});
  RunFor(100ms);
  Kill(1);
  for (int client = 2; client < 10; ++client) {
    AddRank();
    Send({.to = client});
    RunFor(100ms);
    Kill(client);
    RunFor(1s);
  }
  ranks[0].PostReceive(ledger.AddReceive({.rank = 0, .source = 1, .tagged = false, .size = 100}));
  EXPECT_NE(early.receive, nullptr);
}

class TwoRails : public Channels {
 protected:
  TwoRails() : Channels(2) {
    EXPECT_TRUE(Exchanges(0, 1));
    EXPECT_TRUE(Exchanges(1, 0));
  }
};

TEST_F(TwoRails, ALastPacketThatAnAdapterAcknowledgedAndLostBreaksItsReceiver) {
  Send({.to = 1, .flags = FI_DELIVERY_COMPLETE});
  FakeFabric::Wire& wire = WireTo(1);
  ASSERT_TRUE(fabric.ExecuteNext(wire) && fabric.AcknowledgeNext(wire));
  PortOf(1).inbox.clear();
  fabric.RemoveDevice(PortOf(1));
  RunFor(20s);
  EXPECT_EQ(ranks[1].messenger().broken().code, FI_EIO);
}

TEST_F(TwoRails, PeersFindEachOtherAgainAfterATimeWithNoRailInCommon) {
  fabric.RemoveDevice(PortOf(0, 0));
  fabric.RemoveDevice(PortOf(1, 1));
  ASSERT_FALSE(Exchanges(0, 1) || Exchanges(1, 0));
  fabric.RestoreDevice(PortOf(0, 0));
  fabric.RestoreDevice(PortOf(1, 1));
  RunFor(1s);
  EXPECT_TRUE(Exchanges(0, 1));
  EXPECT_TRUE(Exchanges(1, 0));
}

TEST_F(TwoRails, APeerThatComesBackWhileASendToItFailsIsAnswered) {
  AddRankOn({0});
  fabric.RemoveDevice(PortOf(1, 0));
  ASSERT_FALSE(Exchanges(2, 1));
  fabric.RestoreDevice(PortOf(1, 0));

  const SendRecord& acked = Send({.from = 1, .to = 2, .flags = FI_DELIVERY_COMPLETE});
  for (int round = 0; round < 100; ++round) {
    Send({.from = 2, .to = 1});
    RunFor(20ms);
  }
  EXPECT_NE(acked.ended_at, 0);
  EXPECT_EQ(acked.code, 0);
  EXPECT_TRUE(Exchanges(2, 1));
}

class ThreeRails : public Channels {
 protected:
  ThreeRails() : Channels(3) {}

  void SendToShortLivedPeers(int from, const std::vector<size_t>& their_rails) {
    for (int count = 0; count < 8; ++count) {
      const int peer = AddRankOn(their_rails);
      Send({.from = from, .to = peer});
      RunFor(100ms);
      Kill(peer);
      RunFor(1s);
    }
  }

  // Rank `slow` has only rail 0, and does not run while its peer's device there returns.
  void ExpectNoStaleNewsToEndThePeer(bool hears_of_removal) {
    const int slow = AddRankOn({0});
    ASSERT_TRUE(Exchanges(slow, 0));
    fabric.RemoveDevice(PortOf(0));
    if (hears_of_removal) ranks[slow].ProgressIfNeeded();
    stopped = slow;
    RunFor(1s);
    fabric.RestoreDevice(PortOf(0));
    RunFor(1s);
    const SendRecord& send = Send({.to = slow, .flags = FI_DELIVERY_COMPLETE});
    RunFor(1s);
    stopped = -1;
    ranks[slow].messenger().Progress();  // A rank may poll before its thread takes the events.
    RunFor(3s);
    EXPECT_NE(send.ended_at, 0);
    EXPECT_EQ(send.code, 0);
    EXPECT_TRUE(Exchanges(slow, 0));
  }
};

TEST_F(ThreeRails, PeersThatHadOnlyOurRailsAreForgotten) {
  SendToShortLivedPeers(0, {2, 0});
  EXPECT_EQ(ranks[0].messenger().peer_count(), options.channels.remembered_gone_peers);
}

TEST_F(ThreeRails, APeerThatMayLiveOnARailThatWeLackIsRemembered) {
  const int one = AddRankOn({0, 1}), other = AddRankOn({0, 2});
  Receive(one);  // An unexpected message would keep the channel.
  ASSERT_TRUE(Exchanges(one, other) && Exchanges(other, one));
  fabric.RemoveDevice(PortOf(other));
  SendToShortLivedPeers(one, {0});
  fabric.RestoreDevice(PortOf(other));
  RunFor(1s);
  EXPECT_TRUE(Exchanges(other, one));
  EXPECT_TRUE(Exchanges(one, other));
}

TEST_F(ThreeRails, AWaitEndsAtTheTimeoutIfNobodyCanConfirmThePeersEnd) {
  const SendRecord& send = Send({.to = 1, .flags = FI_MATCH_COMPLETE});
  RunFor(1s);
  ASSERT_EQ(send.ended_at, 0);
  ranks[1].host().daemon_is_down = true;
  Kill(1);
  RunFor(30s);
  EXPECT_EQ(send.code, FI_EHOSTUNREACH);
}

TEST_F(ThreeRails, ALateEventDoesNotEndAPeerThatIsBack) { ExpectNoStaleNewsToEndThePeer(false); }
TEST_F(ThreeRails, ALateAnswerDoesNotEndAPeerThatIsBack) { ExpectNoStaleNewsToEndThePeer(true); }

}  // namespace
}  // namespace xrcm::ofi::simulation
