// Where devices differ, softhca takes the more awkward of mlx4 and mlx5.

#include <csignal>
#include <future>

#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

using Mlx = TwoEnds;

TEST_F(Mlx, RefusesToDrainASendQueue) {
  Link link(a_, b_, IBV_QPT_RC);
  EXPECT_EQ(Move(link.Connect().sender, IBV_QPS_SQD), EINVAL);
}

TEST_F(Mlx, AnUndefinedMaskBitIsNotSupported) {
  Link link(a_, b_, IBV_QPT_RC);
  EXPECT_EQ(Move(link.sender, IBV_QPS_RESET, {}, IBV_QP_STATE | 1 << 30), EOPNOTSUPP);
}

TEST_F(Mlx, NoReadDepthSilentlyTurnsReadsOff) {
  Link link(a_, b_, IBV_QPT_RC);
  link.Connect({}, [](ibv_qp_attr& attr) { attr.max_dest_rd_atomic = 0; });
  EXPECT_EQ(link.Run({.opcode = IBV_WR_RDMA_READ}), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Mlx, UnsignalledRequestsHoldTheirPlacesUntilALaterOneIsPolled) {
  Link link(a_, b_, IBV_QPT_RC);
  const Work quiet = {.opcode = IBV_WR_RDMA_WRITE, .flags = 0};
  const uint32_t depth = Query(link.Connect().sender).cap.max_send_wr;
  for (uint32_t i = 1; i < depth; ++i) link.Post(quiet);
  link.Post({.opcode = IBV_WR_RDMA_WRITE});
  EXPECT_EQ(a_.Post(link.sender, link.remote, quiet), ENOMEM);
  Next(a_.cq);
  EXPECT_EQ(a_.Post(link.sender, link.remote, quiet), 0);
}

TEST_F(Mlx, APostToAQpInErrIsFlushed) {
  Link link(a_, b_, IBV_QPT_RC);
  ASSERT_EQ(Move(link.Connect().sender, IBV_QPS_ERR), 0);
  EXPECT_EQ(link.Run({.flags = 0}), IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Mlx, AnRcResponderRaisesEvents) {
  Link link(a_, b_, IBV_QPT_RC);
  link.Connect().Run({.opcode = IBV_WR_RDMA_WRITE, .to = End::kBufferBytes});
  EXPECT_EQ(NextEvent(b_.context).event_type, IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(NextEvent(b_.context).event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
}

TEST_F(Mlx, DestroyingAQpWaitsForItsEventsToBeAcknowledged) {
  Link link(a_, b_, IBV_QPT_RC);
  ASSERT_EQ(Move(link.Connect().receiver, IBV_QPS_ERR), 0);
  ibv_async_event event;
  ASSERT_EQ(ibv_get_async_event(b_.context, &event), 0);
  std::future<int> destroyed = std::async(std::launch::async, ibv_destroy_qp, link.receiver);
  EXPECT_EQ(destroyed.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  ibv_ack_async_event(&event);
  EXPECT_EQ(destroyed.get(), 0);
}

TEST_F(Mlx, DestroyingAQpTakesBackItsUnreadEvents) {
  Link gone(a_, b_, IBV_QPT_RC), kept(a_, b_, IBV_QPT_RC);
  ASSERT_EQ(Move(gone.Connect().receiver, IBV_QPS_ERR), 0);
  ASSERT_EQ(Move(kept.Connect().receiver, IBV_QPS_ERR), 0);
  ASSERT_EQ(ibv_destroy_qp(gone.receiver), 0);
  EXPECT_EQ(NextEvent(b_.context).element.qp, kept.receiver);
  EXPECT_FALSE(Readable(b_.context->async_fd));
}

// Leaves receives 0 and 2 of the first link in the CQ, and 1 of the second.
void Interleave(Link& first, Link& second) {
  first.Connect();
  second.Connect();
  for (uint64_t id = 0; id < 3; ++id) {
    const Link& link = id == 1 ? second : first;
    link.to.PostReceive(link.srq, id);
    ASSERT_EQ(link.Run(), IBV_WC_SUCCESS);
  }
}

TEST_F(Mlx, DestroyingAQpRemovesOnlyItsOwnCompletions) {
  Link first(a_, b_, IBV_QPT_RC), second(a_, b_, IBV_QPT_RC);
  Interleave(first, second);
  ASSERT_EQ(ibv_destroy_qp(second.receiver), 0);
  EXPECT_EQ(Next(b_.cq).wr_id, 0U);
  EXPECT_EQ(Next(b_.cq).wr_id, 2U);
  EXPECT_TRUE(Empty(b_.cq));
}

using MlxXrc = TwoEnds;

// mlx4 removes them.
TEST_F(MlxXrc, ACompletionOfADestroyedSrqFailsOnePollAndLosesItsBatch) {
  Link first(a_, b_, IBV_QPT_XRC_SEND), second(a_, b_, IBV_QPT_XRC_SEND);
  Interleave(first, second);
  ASSERT_EQ(ibv_destroy_srq(second.srq), 0);
  ibv_wc batch[3];
  EXPECT_LT(ibv_poll_cq(b_.cq, 3, batch), 0);
  EXPECT_EQ(Next(b_.cq).wr_id, 2U);
  EXPECT_TRUE(Empty(b_.cq));
}

TEST_F(MlxXrc, TheFirstPacketInRtrRaisesCommEstOnce) {
  Link link(a_, b_, IBV_QPT_XRC_SEND);
  link.Connect();
  EXPECT_FALSE(Readable(b_.context->async_fd));
  for (int i = 0; i < 2; ++i) ASSERT_EQ(link.Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  ASSERT_NE(link.Run({.opcode = IBV_WR_RDMA_WRITE, .to = End::kBufferBytes}), IBV_WC_SUCCESS);
  for (const ibv_event_type type : {IBV_EVENT_COMM_EST, IBV_EVENT_QP_ACCESS_ERR}) {
    const ibv_async_event event = NextEvent(b_.context, /*with_established=*/true);
    EXPECT_EQ(std::pair(event.event_type, event.element.qp), std::pair(type, link.receiver));
  }
}

TEST_F(MlxXrc, AReceiveQpThatGoesToErrRaisesTheLastWqeEventOnce) {
  Link link(a_, b_, IBV_QPT_XRC_SEND);
  link.Connect();
  for (int i = 0; i < 2; ++i) ASSERT_EQ(Move(link.receiver, IBV_QPS_ERR), 0);
  const ibv_async_event event = NextEvent(b_.context);
  EXPECT_EQ(std::pair(event.event_type, event.element.qp),
            std::pair(IBV_EVENT_QP_LAST_WQE_REACHED, link.receiver));
  EXPECT_FALSE(Readable(b_.context->async_fd));
}

TEST_F(MlxXrc, AFreedSrqNumberComesBackAtOnceAndTakesAStaleSendersMessage) {
  Link link(a_, b_, IBV_QPT_XRC_SEND);
  ASSERT_EQ(ibv_destroy_srq(link.srq), 0);
  ibv_srq* successor = b_.NewSrq(link.domain);
  ASSERT_EQ(NumberOf(successor), link.remote.srqn);
  b_.PostReceive(successor, /*id=*/2);
  EXPECT_EQ(link.Connect().Run(), IBV_WC_SUCCESS);
  EXPECT_EQ(Next(b_.cq).wr_id, 2U);
}

TEST_F(MlxXrc, AnOverrunOfTheReceiversCqBreaksThePair) {
  ibv_cq* small = b_.NewCq(2);
  Link link(a_, b_, IBV_QPT_XRC_SEND, small);
  link.Connect();
  for (int i = 0; i <= small->cqe; ++i) {
    b_.PostReceive(link.srq);
    EXPECT_EQ(link.Run(), i < small->cqe ? IBV_WC_SUCCESS : IBV_WC_REM_OP_ERR);
  }
  EXPECT_EQ(NextEvent(b_.context).event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(NextEvent(b_.context).event_type, IBV_EVENT_QP_FATAL);
  EXPECT_EQ(StateOf(link.receiver), IBV_QPS_ERR);
}

ibv_qp* OpenedHandle() {
  const End& end = *new End;
  ibv_xrcd* domain = end.OpenDomain();
  return end.OpenQp(domain, end.NewReceiveQp(domain)->qp_num);
}

bool Crashed(int status) { return WIFSIGNALED(status); }

TEST(MlxXrcDeathTest, DestroyingOrResettingAnOpenedHandleCrashes) {
  const bool explains = std::string(End().context->device->name).starts_with("softhca");
  const char* explanation = explains ? "came from ibv_open_qp. mlx5 crashes here" : "";
  EXPECT_EXIT(ibv_destroy_qp(OpenedHandle()), Crashed, explanation);
  EXPECT_EXIT(Move(OpenedHandle(), IBV_QPS_RESET), Crashed, explanation);
}

}  // namespace
}  // namespace conformance
