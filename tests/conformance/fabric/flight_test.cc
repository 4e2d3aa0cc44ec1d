// The in-flight mode, and messages that are half received.

#include <gmock/gmock.h>

#include <algorithm>
#include <thread>

#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

constexpr uint32_t kLongSend = 8192;  // Eight packets.

class HalfReceived : public Fabric {
 protected:
  // Leaves the receiver holding receive 7.
  void LoseTail(Link& link) {
    std::fill_n(link.from.buffer.begin(), kLongSend, 1);
    link.to.PostReceive(link.srq, 7, 0, kLongSend);
    control().LoseNextTail("n1");
    ASSERT_EQ(link.Connect(Impatient).Run({.length = kLongSend}), IBV_WC_RETRY_EXC_ERR);
    ASSERT_EQ(std::ranges::count(link.to.buffer, 1), kLongSend / 2);
    ASSERT_EQ(HeldAndLost(), std::pair(1UL, 0UL));
    ASSERT_TRUE(Empty(link.to.cq));
  }

  std::pair<uint64_t, uint64_t> HeldAndLost() {
    const softhca::NodeCounts counts = control().Counts("n1");
    return {counts.held_receives, counts.lost_receives};
  }
};

TEST_F(HalfReceived, ErrFlushesTheReceiveBeforeTheLastWqeEvent) {
  for (const ibv_qp_type type : {kXrc, IBV_QPT_RC}) {
    Link link(On(0), On(1), type);
    LoseTail(link);
    ASSERT_EQ(Move(link.receiver, IBV_QPS_ERR), 0);
    EXPECT_EQ(NextEvent(link.to.context).event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    ibv_wc wc;
    ASSERT_EQ(ibv_poll_cq(link.to.cq, 1, &wc), 1);
    EXPECT_EQ(std::tuple(wc.wr_id, wc.status, wc.qp_num),
              std::tuple(7U, IBV_WC_WR_FLUSH_ERR, link.receiver->qp_num));
    EXPECT_EQ(HeldAndLost(), std::pair(0UL, 0UL));
  }
}

TEST_F(HalfReceived, DestroyingTheQpFromRtrLosesTheReceive) {
  Link link(On(0), On(1), kXrc);
  LoseTail(link);
  ASSERT_EQ(ibv_destroy_qp(link.receiver), 0);
  EXPECT_EQ(HeldAndLost(), std::pair(0UL, 1UL));
  EXPECT_TRUE(Empty(link.to.cq));
}

TEST_F(HalfReceived, ResettingTheQpFromRtrLosesTheReceive) {
  Link link(On(0), On(1), kXrc);
  LoseTail(link);
  ASSERT_EQ(Move(link.receiver, IBV_QPS_RESET), 0);
  EXPECT_EQ(HeldAndLost(), std::pair(0UL, 1UL));
}

TEST_F(HalfReceived, TheReceiveStaysWithTheQpWhenItsSenderGoes) {
  Link link(On(0), On(1), kXrc);
  LoseTail(link);
  link.from.Close();
  EXPECT_EQ(HeldAndLost(), std::pair(1UL, 0UL));
  EXPECT_TRUE(Empty(link.to.cq));
}

TEST_F(HalfReceived, ADeviceWithoutTheEventStillFlushes) {
  spec_.nodes[1].last_wqe = false;
  Link link(On(0), On(1), kXrc);
  LoseTail(link);
  ASSERT_EQ(Move(link.receiver, IBV_QPS_ERR), 0);
  EXPECT_EQ(Next(link.to.cq).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_THAT(PendingEvents(link.to.context), testing::ElementsAre());
}

class InFlight : public Fabric {
 protected:
  static constexpr uint32_t kBurst = 16;

  InFlight() { spec_.in_flight_seed = 1; }

  // Posts writes of 1 to words of their own, and gives how many of them took effect although none
  // succeeded.
  size_t AppliedBehindALostAck(End& a, End& b) {
    std::fill_n(&b.Word(), kBurst, 0);
    a.Word() = 1;
    Link link(a, b, kXrc);
    link.Connect([](ibv_qp_attr& attr) { attr.timeout = 10; });
    control().LoseNextAck("n1");
    // One call posts them all, so that the first cannot time out before the last is posted.
    ibv_sge source = a.Sge(0, 8);
    ibv_send_wr writes[kBurst], *bad;
    for (uint32_t i = 0; i < kBurst; ++i) {
      writes[i] = {.next = i + 1 < kBurst ? &writes[i + 1] : nullptr,
                   .sg_list = &source,
                   .num_sge = 1,
                   .opcode = IBV_WR_RDMA_WRITE};
      writes[i].wr.rdma = {link.remote.address + uint64_t{8} * i, link.remote.rkey};
      writes[i].qp_type.xrc.remote_srqn = link.remote.srqn;
    }
    EXPECT_EQ(ibv_post_send(link.sender, writes, &bad), 0);
    for (uint32_t i = 0; i < kBurst; ++i) {
      EXPECT_EQ(Next(a.cq).status, i == 0 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR);
    }
    const uint64_t* words = &b.Word();
    EXPECT_TRUE(std::is_sorted(words, words + kBurst, std::greater())) << "a gap";
    return std::count(words, words + kBurst, 1);
  }

  std::vector<size_t> AppliedOnSeveralQps() {
    End &a = On(0), &b = On(1);
    std::vector<size_t> applied;
    for (int qp = 0; qp < 4; ++qp) applied.push_back(AppliedBehindALostAck(a, b));
    return applied;
  }
};

TEST_F(InFlight, ARequestReadsItsSourceWhenItArrivesButInlineDataAtThePost) {
  Link link(On(0), On(1), kXrc);
  link.Connect();
  const auto sees_a_later_store = [&link](unsigned flags) {
    link.from.Word() = 1;
    link.Post({.opcode = IBV_WR_RDMA_WRITE, .flags = flags | IBV_SEND_SIGNALED});
    link.from.Word() = 2;
    EXPECT_EQ(Next(link.from.cq).status, IBV_WC_SUCCESS);
    return link.to.Word() == 2;
  };
  WaitUntil([&] { return sees_a_later_store(0); }, "request that read its source late");
  for (int i = 0; i < 100; ++i) EXPECT_FALSE(sees_a_later_store(IBV_SEND_INLINE));
}

TEST_F(InFlight, RequestsBehindALostAckTakeEffectAsTheSeedDecides) {
  const std::vector<size_t> first = AppliedOnSeveralQps();
  EXPECT_THAT(first, testing::Contains(testing::Gt(1U)));
  EXPECT_EQ(AppliedOnSeveralQps(), first);
  Restart();
  spec_.in_flight_seed = 2;
  EXPECT_NE(AppliedOnSeveralQps(), first);
}

TEST_F(InFlight, AnAckThatMeetsACutIsSentAgainAndTheRequestActsOnce) {
  Link link(On(0), On(1), kXrc);
  link.Connect([](ibv_qp_attr& attr) { attr.timeout = 0; });
  uint64_t round = 0;
  const auto ack_met_the_cut = [&] {
    ++round;
    link.Post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1});
    control().SetCut("n1", softhca::kAllRails, true);
    const bool acted = link.to.Word() == round;
    // Longer than any answer takes.
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const bool completed = !Empty(link.from.cq);
    control().SetCut("n1", softhca::kAllRails, false);
    if (!completed) {
      EXPECT_EQ(Next(link.from.cq).status, IBV_WC_SUCCESS);
    }
    EXPECT_EQ(std::pair(link.from.Word(), link.to.Word()), std::pair(round - 1, round));
    return acted && !completed;
  };
  WaitUntil(ack_met_the_cut, "acknowledgement that meets the cut");
}

TEST_F(InFlight, ASendCanBeHalfReceivedWhenItsQpFails) {
  End &a = On(0), &b = On(1);
  const auto is_flushed = [&] {
    Link link(a, b, kXrc);
    b.PostReceive(link.srq, 0, 0, kLongSend);
    link.Connect([](ibv_qp_attr& attr) { attr.timeout = 0; }).Post({.length = kLongSend});
    bool held = false;
    WaitUntil([&] { return !Empty(a.cq) || (held = control().Counts("n1").held_receives != 0); },
              "progress");
    EXPECT_EQ(Move(link.receiver, IBV_QPS_ERR), 0);
    EXPECT_EQ(ibv_destroy_qp(link.sender), 0);
    ibv_wc wc;
    const bool flushed = ibv_poll_cq(b.cq, 1, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR;
    EXPECT_TRUE(held || !flushed);
    EXPECT_EQ(ibv_destroy_qp(link.receiver) | ibv_destroy_srq(link.srq), 0);
    return flushed;
  };
  WaitUntil(is_flushed, "half-received send");
}

}  // namespace
}  // namespace conformance
