// What a program sees when its device is removed under it. It runs on any device that can be, and
// needs two shell commands: $CONFORMANCE_REMOVE_DEVICE and $CONFORMANCE_ADD_DEVICE.

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cstdlib>

#include "tests/conformance/rig.h"

namespace conformance {
namespace {

void RunCommandIn(const char* variable) {
  const char* command = std::getenv(variable);
  Require(command != nullptr && std::system(command) == 0, std::string("run $") + variable);
}

size_t CountDevices() {
  int count = 0;
  ibv_free_device_list(ibv_get_device_list(&count));
  return count;
}

// One test, because a removal is slow.
TEST(Removal, AContextIsDeadForGoodAndTheDeviceServesAgainWhenItReturns) {
  End a, b;
  Link link(a, b, IBV_QPT_XRC_SEND);
  ASSERT_EQ(link.Connect().Run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  ibv_comp_channel* channel = Require(ibv_create_comp_channel(a.context), "make a channel");
  ibv_cq* notified = a.NewCq(8, channel);
  ibv_pd* spare_pd = Require(ibv_alloc_pd(a.context), "make a PD");
  const int index = ibv_get_device_index(a.context->device);

  RunCommandIn("CONFORMANCE_REMOVE_DEVICE");
  EXPECT_EQ(CountDevices(), 0U);
  EXPECT_EQ(NextEvent(a.context).event_type, IBV_EVENT_DEVICE_FATAL);

  // No later event comes, so a program that missed that one waits for ever. A channel is always
  // ready, and has nothing to give.
  EXPECT_FALSE(Readable(a.context->async_fd, std::chrono::milliseconds(100)));
  ibv_cq* cq;
  void* cq_context;
  ASSERT_TRUE(Readable(channel->fd));
  EXPECT_EQ(ibv_get_cq_event(channel, &cq, &cq_context) == -1 ? errno : 0, EIO);

  // The data path is memory, so it takes requests, and never completes them.
  EXPECT_EQ(a.Post(link.sender, link.remote), 0);
  b.PostReceive(link.srq);
  ibv_port_attr port;
  EXPECT_EQ(ibv_query_port(a.context, 1, &port), EIO);
  EXPECT_EQ(ErrorOf(ibv_alloc_pd(a.context)), EIO);
  EXPECT_EQ(ErrorOf(ibv_reg_mr(a.pd, a.buffer.data(), 1, 0)), EIO);
  EXPECT_EQ(ErrorOf(ibv_create_cq(a.context, 8, nullptr, nullptr, 0)), EIO);
  EXPECT_EQ(Move(link.sender, IBV_QPS_ERR), EIO);

  // The objects have gone already, so freeing them succeeds.
  EXPECT_EQ(ibv_destroy_qp(link.sender), 0);
  EXPECT_EQ(ibv_destroy_qp(link.receiver), 0);
  EXPECT_EQ(ibv_destroy_srq(link.srq), 0);
  EXPECT_EQ(ibv_close_xrcd(link.domain), 0);
  EXPECT_EQ(ibv_destroy_cq(notified), 0);
  EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
  EXPECT_EQ(ibv_dereg_mr(a.mr), 0);
  EXPECT_EQ(ibv_dealloc_pd(spare_pd), 0);

  RunCommandIn("CONFORMANCE_ADD_DEVICE");
  EXPECT_TRUE(Empty(a.cq));
  EXPECT_EQ(ErrorOf(ibv_alloc_pd(a.context)), EIO);

  // The dead contexts are still open, but their two buffers no longer count as pinned.
  const rlimit two_buffers = {3 * End::kBufferBytes, 3 * End::kBufferBytes};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &two_buffers), 0);
  End c, d;
  EXPECT_NE(ibv_get_device_index(c.context->device), index);
  EXPECT_EQ(Link(c, d, IBV_QPT_XRC_SEND).Connect().Run({.opcode = IBV_WR_RDMA_WRITE}),
            IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace conformance
