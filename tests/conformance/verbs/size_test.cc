// The sizes that libmlx5 allows and reports for queues.

#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

class MlxSizes : public ByQpType {
 protected:
  // What a QP gets, or nothing if it is refused with EINVAL. `opcodes` is its send_ops_flags.
  std::optional<ibv_qp_cap> Granted(ibv_qp_cap wanted, uint64_t opcodes = 0) {
    ibv_qp_init_attr_ex request = a_.QpRequest(GetParam());
    request.cap = wanted;
    request.send_ops_flags = opcodes;
    if (opcodes != 0) request.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    ibv_qp* qp = ibv_create_qp_ex(a_.context, &request);
    if (qp == nullptr) {
      EXPECT_EQ(errno, EINVAL);
      return std::nullopt;
    }
    EXPECT_EQ(ibv_destroy_qp(qp), 0);
    return request.cap;
  }

  static ibv_qp_cap Sends(uint32_t requests, uint32_t inline_bytes) {
    return {.max_send_wr = requests, .max_send_sge = 1, .max_inline_data = inline_bytes};
  }
};

INSTANTIATE_TEST_SUITE_P(, MlxSizes, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND), QpTypeName);

TEST_P(MlxSizes, XrcHasSixteenBytesLessForInlineData) {
  const uint32_t most = xrc() ? 812 : 828;
  EXPECT_EQ(Granted(Sends(8, most)).value().max_inline_data, most);
  EXPECT_FALSE(Granted(Sends(8, most + 1)));
}

TEST_P(MlxSizes, AQpThatListsItsOpcodesHasMoreRoomForInlineData) {
  for (const auto& [opcodes, most_for_rc] :
       {std::pair(IBV_QP_EX_WITH_SEND, 1004U), std::pair(IBV_QP_EX_WITH_RDMA_READ, 988U),
        std::pair(IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, 972U)}) {
    const uint32_t most = most_for_rc - (xrc() ? 16 : 0);
    EXPECT_EQ(Granted(Sends(8, most), opcodes).value().max_inline_data, most);
    EXPECT_FALSE(Granted(Sends(8, most + 1), opcodes));
  }
}

TEST_P(MlxSizes, ASendQueueHasAtMost32768BlocksOf64Bytes) {
  // With 64 bytes inline a request takes five blocks, and with none it takes four.
  for (const auto& [inline_bytes, most] : {std::pair(64U, 6553U), std::pair(0U, 8192U)}) {
    EXPECT_EQ(Granted(Sends(most, inline_bytes)).value().max_send_wr, most);
    EXPECT_FALSE(Granted(Sends(most + 1, inline_bytes)));
  }
}

TEST_P(MlxSizes, ASendQueueGetsWhatFitsAPowerOfTwoOfBlocks) {
  const ibv_qp_cap cap = Granted(Sends(64, 64)).value();
  EXPECT_EQ(cap.max_send_wr, 102U);
  EXPECT_EQ(cap.max_inline_data, xrc() ? 108U : 124U);
}

TEST_P(MlxSizes, APostBeyondTheGrantedSizesIsRefused) {
  Link link(a_, b_, GetParam());
  const ibv_qp_cap cap = Query(link.Connect().sender).cap;
  Work work = {.opcode = IBV_WR_RDMA_WRITE,
               .length = cap.max_inline_data,
               .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  EXPECT_EQ(link.Run(work), IBV_WC_SUCCESS);
  ++work.length;
  EXPECT_EQ(a_.Post(link.sender, link.remote, work), ENOMEM);
  work = {.opcode = IBV_WR_RDMA_WRITE, .sges = std::vector(cap.max_send_sge + 1, a_.Sge(0, 8))};
  EXPECT_EQ(a_.Post(link.sender, link.remote, work), ENOMEM);
}

using MlxReceiveSizes = TwoEnds;

TEST_F(MlxReceiveSizes, AReceiveQueueRoundsUpToPowersOfTwo) {
  ibv_qp_init_attr_ex request = a_.QpRequest(IBV_QPT_RC);
  request.cap.max_recv_wr = 100;
  request.cap.max_recv_sge = 3;
  ASSERT_NE(ibv_create_qp_ex(a_.context, &request), nullptr);
  EXPECT_EQ(request.cap.max_recv_wr, 128U);
  EXPECT_EQ(request.cap.max_recv_sge, 4U);
}

TEST_F(MlxReceiveSizes, AnSrqKeepsOneEntryAndOneSegmentOfEachForItself) {
  ibv_srq_init_attr request = {.attr = {.max_wr = 64, .max_sge = 2}};
  ASSERT_NE(ibv_create_srq(a_.pd, &request), nullptr);
  EXPECT_EQ(request.attr.max_wr, 127U);
  EXPECT_EQ(request.attr.max_sge, 3U);
}

}  // namespace
}  // namespace conformance
