// Requests that fail: the sender's status, the receiver's event, and which QPs go to ERR.

#include "tests/conformance/child.h"
#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

class Errors : public ByQpType {
 protected:
  void ExpectOnlyTheSenderFailed() {
    EXPECT_EQ(StateOf(link_.sender), IBV_QPS_ERR);
    EXPECT_EQ(StateOf(link_.receiver), IBV_QPS_RTR);
    EXPECT_TRUE(PendingEvents(b_.context).empty());
    EXPECT_TRUE(Empty(b_.cq));
  }

  // rxe raises no event for these errors, so Mlx.AnRcResponderRaisesEvents has RC's.
  void ExpectBothFailed(std::optional<ibv_event_type> type) {
    EXPECT_EQ(StateOf(link_.sender), IBV_QPS_ERR);
    WaitUntil([&] { return StateOf(link_.receiver) == IBV_QPS_ERR; }, "ERR at the receiver");
    if (!xrc() || !type) return;
    const ibv_async_event event = NextEvent(b_.context);
    EXPECT_EQ(event.event_type, type);
    EXPECT_EQ(event.element.qp, link_.receiver);
  }

  Link link_{a_, b_, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, Errors, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND), QpTypeName);

TEST_P(Errors, AnEmptySrqUsesUpTheRnrRetries) {
  link_.Connect([](ibv_qp_attr& attr) { attr.rnr_retry = 2; });
  EXPECT_EQ(link_.Run(), IBV_WC_RNR_RETRY_EXC_ERR);
  ExpectOnlyTheSenderFailed();
}

TEST_P(Errors, SevenRnrRetriesAreForEverAndStallWhatFollows) {
  a_.Word() = 1;
  link_.Connect().Post({.id = 1});
  link_.Post({.opcode = IBV_WR_RDMA_WRITE, .id = 2, .to = 64});
  // Outlast a sender that has six retries of a four times longer delay.
  Link clock(a_, b_, GetParam());
  clock.Connect([](ibv_qp_attr& attr) { attr.rnr_retry = 6; },
                [](ibv_qp_attr& attr) { attr.min_rnr_timer = 16; });
  clock.Post({.id = 3});
  ASSERT_EQ(Next(a_.cq).wr_id, 3U);
  EXPECT_EQ(b_.Word(64), 0U);

  b_.PostReceive(link_.srq);
  for (const uint64_t id : {1, 2}) {
    const ibv_wc wc = Next(a_.cq);
    EXPECT_EQ(std::pair(wc.wr_id, wc.status), std::pair(id, IBV_WC_SUCCESS));
  }
  EXPECT_EQ(b_.Word(64), 1U);
}

TEST_P(Errors, AWrongRkey) {
  link_.remote.rkey ^= 1;
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_READ}), IBV_WC_REM_ACCESS_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(Errors, TheRkeyOfADeregisteredRegion) {
  ASSERT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_dereg_mr(b_.mr), 0);
  ASSERT_NE(ibv_reg_mr(b_.pd, b_.buffer.data(), 8, kAllAccess), nullptr);
  EXPECT_EQ(link_.Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_REM_ACCESS_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(Errors, TheRkeyOfAnotherPd) {
  link_.remote.rkey = ibv_reg_mr(ibv_alloc_pd(b_.context), b_.buffer.data(), 8, kAllAccess)->rkey;
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_REM_ACCESS_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(Errors, ARangeThatEndsPastTheRegion) {
  constexpr uint32_t kLastWord = End::kBufferBytes - 8;
  a_.Word() = UINT64_MAX;
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE, .to = kLastWord + 1}),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(b_.Word(kLastWord), 0U);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(Errors, ARegionWithoutTheRight) {
  link_.remote.rkey =
      ibv_reg_mr(b_.pd, b_.buffer.data(), 8, kAllAccess & ~IBV_ACCESS_REMOTE_ATOMIC)->rkey;
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD}), IBV_WC_REM_ACCESS_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(Errors, AnOpcodeThatTheResponderHasNotEnabled) {
  link_.Connect({}, [](ibv_qp_attr& attr) { attr.qp_access_flags = IBV_ACCESS_REMOTE_READ; });
  EXPECT_EQ(link_.Run({.opcode = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
  EXPECT_EQ(link_.Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_REQ_ERR);
}

TEST_P(Errors, AResponderThatIsGoneIsSilentForTheWholeTimeout) {
  link_.Connect(Impatient);
  ASSERT_EQ(ibv_destroy_qp(link_.receiver), 0);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(link_.Run(), IBV_WC_RETRY_EXC_ERR);
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(4));
  EXPECT_EQ(StateOf(link_.sender), IBV_QPS_ERR);
}

TEST_P(Errors, AResponderInErrOrInitIsSilent) {
  for (const ibv_qp_state state : {IBV_QPS_ERR, IBV_QPS_INIT}) {
    const Link link(a_, b_, GetParam());
    b_.PostReceive(link.srq);
    Raise(link.receiver, state, Attributes(a_.Address(), link.sender->qp_num));
    ibv_qp_attr attr = Attributes(b_.Address(), link.receiver->qp_num);
    Impatient(attr);
    Raise(link.sender, IBV_QPS_RTS, attr);
    EXPECT_EQ(link.Run(), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(StateOf(link.receiver), state);
    EXPECT_TRUE(Empty(b_.cq));
  }
}

TEST_P(Errors, ARetryReachesAResponderThatWasLate) {
  b_.PostReceive(link_.srq);
  ibv_qp_attr attr = Attributes(b_.Address(), link_.receiver->qp_num);
  attr.timeout = 18;  // Eight tries, 1 s apart.
  Raise(link_.sender, IBV_QPS_RTS, attr);
  link_.Post();
  Raise(link_.receiver, IBV_QPS_RTR, Attributes(a_.Address(), link_.sender->qp_num));
  EXPECT_EQ(Next(a_.cq).status, IBV_WC_SUCCESS);
}

TEST_P(Errors, APsnAheadIsNeverAccepted) {
  b_.PostReceive(link_.srq);
  link_.Connect(Impatient, [](ibv_qp_attr& attr) { attr.rq_psn -= 5; });
  EXPECT_EQ(link_.Run(), IBV_WC_RETRY_EXC_ERR);
  ExpectOnlyTheSenderFailed();
}

TEST_P(Errors, WhatFollowsAFailureIsFlushedInOrderSignalledOrNot) {
  a_.Word() = 1;
  link_.Connect().Post({.id = 0});  // Waits for a receive, so that the others queue up.
  link_.Post({.opcode = IBV_WR_RDMA_WRITE, .id = 1, .to = End::kBufferBytes, .flags = 0});
  link_.Post({.opcode = IBV_WR_RDMA_WRITE, .id = 2, .to = 64, .flags = 0});
  link_.Post({.opcode = IBV_WR_RDMA_WRITE, .id = 3, .to = 64});
  b_.PostReceive(link_.srq);
  uint64_t id = 0;
  for (const ibv_wc_status status :
       {IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR}) {
    const ibv_wc wc = Next(a_.cq);
    EXPECT_EQ(std::pair(wc.wr_id, wc.status), std::pair(id++, status));
  }
  EXPECT_EQ(b_.Word(64), 0U);
}

TEST_P(Errors, AMoveToErrFlushesWhatWaits) {
  link_.Connect().Post();
  ASSERT_EQ(Move(link_.sender, IBV_QPS_ERR), 0);
  EXPECT_EQ(Next(a_.cq).status, IBV_WC_WR_FLUSH_ERR);
}

TEST_P(Errors, APairWorksAgainAfterAReset) {
  ASSERT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE, .to = End::kBufferBytes}),
            IBV_WC_REM_ACCESS_ERR);
  ASSERT_EQ(Move(link_.sender, IBV_QPS_RESET), 0);
  ASSERT_EQ(Move(link_.receiver, IBV_QPS_RESET), 0);
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

TEST_P(Errors, AFullSendQueueRefusesAPost) {
  link_.Connect();
  const uint32_t depth = Query(link_.sender).cap.max_send_wr;
  for (uint32_t i = 0; i < depth; ++i) link_.Post();
  EXPECT_EQ(a_.Post(link_.sender, link_.remote), ENOMEM);
}

// The rows on which rxe goes its own way; docs/softhca.md has its answers.
class MlxErrors : public Errors {};

INSTANTIATE_TEST_SUITE_P(, MlxErrors, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND), QpTypeName);

TEST_P(MlxErrors, AMessageLongerThanItsBuffer) {
  b_.PostReceive(link_.srq, /*id=*/5, 0, /*length=*/64);
  EXPECT_EQ(link_.Connect().Run({.length = 65}), IBV_WC_REM_INV_REQ_ERR);
  const ibv_wc wc = Next(b_.cq);
  EXPECT_EQ(wc.wr_id, 5U);
  EXPECT_EQ(wc.status, IBV_WC_LOC_LEN_ERR);
  ExpectBothFailed(std::nullopt);
}

TEST_P(MlxErrors, AMisalignedAtomic) {
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 4}),
            IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_REQ_ERR);
}

TEST_P(MlxErrors, AWrongLkey) {
  b_.PostReceive(link_.srq);
  ibv_sge sge = a_.Sge(0, 8);
  sge.lkey ^= 1;
  EXPECT_EQ(link_.Connect().Run({.sges = {sge}}), IBV_WC_LOC_PROT_ERR);
  ExpectOnlyTheSenderFailed();
}

TEST_P(MlxErrors, APsnBehindIsAcknowledgedAndNotDelivered) {
  b_.PostReceive(link_.srq);
  link_.Connect({}, [](ibv_qp_attr& attr) { attr.rq_psn += 1; });
  EXPECT_EQ(link_.Run(), IBV_WC_SUCCESS);
  EXPECT_TRUE(Empty(b_.cq));
  EXPECT_EQ(StateOf(link_.receiver), IBV_QPS_RTR);
}

using RcErrors = TwoEnds;

TEST_F(RcErrors, AMoveToErrFlushesReceivesInOrder) {
  ibv_qp* qp = a_.NewQp(a_.QpRequest(IBV_QPT_RC));
  Raise(qp, IBV_QPS_RTS, Attributes(b_.Address(), 0x1234));
  ibv_recv_wr second = {.wr_id = 2}, first = {.wr_id = 1, .next = &second}, *bad;
  ASSERT_EQ(ibv_post_recv(qp, &first, &bad), 0);
  ASSERT_EQ(Move(qp, IBV_QPS_ERR), 0);
  for (const uint64_t id : {1, 2}) {
    const ibv_wc wc = Next(a_.cq);
    EXPECT_EQ(std::pair(wc.wr_id, wc.status), std::pair(id, IBV_WC_WR_FLUSH_ERR));
  }
}

TEST_F(RcErrors, ACqThatOverrunsRaisesAnEvent) {
  ibv_qp_init_attr_ex request = a_.QpRequest(IBV_QPT_RC);
  ibv_cq* small = request.send_cq = a_.NewCq(2);
  Link link(a_, b_, IBV_QPT_RC);
  link.sender = a_.NewQp(request);
  link.Connect();
  for (int i = 0; i <= small->cqe; ++i) link.Post({.opcode = IBV_WR_RDMA_WRITE});
  const ibv_async_event event = NextEvent(a_.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(event.element.cq, small);
}

// The rows that only XRC has.
class SrqNumbers : public Errors {};

INSTANTIATE_TEST_SUITE_P(, SrqNumbers, testing::Values(IBV_QPT_XRC_SEND), QpTypeName);

TEST_P(SrqNumbers, AnUnknownOneBreaksBothQpsAndNoOtherPair) {
  Link other(a_, b_, GetParam());
  other.receiver = b_.NewReceiveQp(link_.domain);
  other.remote = link_.remote;
  link_.remote.srqn = 0xfffffe;
  EXPECT_EQ(link_.Connect().Run(), IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);

  b_.PostReceive(link_.srq);
  EXPECT_EQ(other.Connect().Run(), IBV_WC_SUCCESS);
}

TEST_P(SrqNumbers, ADestroyedOneFailsAWriteToo) {
  ASSERT_EQ(ibv_destroy_srq(link_.srq), 0);
  EXPECT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(SrqNumbers, OneOfAnotherDomain) {
  ibv_srq* foreign = b_.NewSrq(b_.OpenDomain());
  b_.PostReceive(foreign);
  link_.remote.srqn = NumberOf(foreign);
  EXPECT_EQ(link_.Connect().Run(), IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_TRUE(Empty(b_.cq));
}

TEST_P(SrqNumbers, OneDiesWithItsProcess) {
  const DomainFile file;
  Child owner([&](const Line& parent) {
    const End end;
    ibv_srq* srq = end.NewSrq(end.OpenDomain(file.fd));
    for (int i = 0; i < 2; ++i) end.PostReceive(srq);
    parent.Write(end.AsRemote(srq));
    Idle();
  });
  link_.remote = owner.Read<Remote>();
  link_.receiver = b_.NewReceiveQp(b_.OpenDomain(file.fd));
  ASSERT_EQ(link_.Connect().Run(), IBV_WC_SUCCESS);
  owner.Kill();
  EXPECT_EQ(link_.Run(), IBV_WC_REM_INV_REQ_ERR);
  ExpectBothFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(SrqNumbers, AReceiveQpIsNotToldThatItsSenderIsGone) {
  ASSERT_EQ(link_.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  a_.Close();
  EXPECT_EQ(StateOf(link_.receiver), IBV_QPS_RTR);
  EXPECT_TRUE(PendingEvents(b_.context).empty());
}

}  // namespace
}  // namespace conformance
