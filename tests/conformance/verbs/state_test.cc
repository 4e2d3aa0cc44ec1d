// The kernel's table of QP transitions, and its checks on other objects.

#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

constexpr int kResponderOnly = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kRequesterOnly = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;

class States : public ByQpType {
 protected:
  ibv_qp* In(ibv_qp_state state) {
    ibv_qp* qp = GetParam() == IBV_QPT_XRC_RECV ? a_.NewReceiveQp(a_.OpenDomain())
                                                : a_.NewQp(a_.QpRequest(GetParam()));
    Raise(qp, state, attr_);
    return qp;
  }

  // The bits that the kernel removes before it checks a mask.
  int Ignored() const {
    return !xrc() ? 0 : GetParam() == IBV_QPT_XRC_SEND ? kResponderOnly : kRequesterOnly;
  }

  // Tries the transition with each single bit of its mask flipped.
  void CheckRow(ibv_qp_state from, ibv_qp_state to, int required, int optional) {
    ibv_qp_attr attr = attr_;
    attr.cur_qp_state = from;
    for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
      // Devices differ on whether they have alternate paths.
      if ((bit & optional & (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)) != 0) continue;
      ibv_qp* qp = In(from);
      const bool allowed = (bit & (optional | Ignored())) != 0;
      EXPECT_EQ(Move(qp, to, attr, required ^ bit), allowed ? 0 : EINVAL) << std::hex << bit;
      EXPECT_EQ(StateOf(qp), allowed ? to : from) << std::hex << bit;
      ibv_destroy_qp(qp);
    }
  }

  static constexpr int kOptionalAtRts = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS |
                                        IBV_QP_PATH_MIG_STATE | IBV_QP_MIN_RNR_TIMER;
  const ibv_qp_attr attr_ = Attributes(b_.Address(), 0x1234);
};

INSTANTIATE_TEST_SUITE_P(, States, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV),
                         QpTypeName);

TEST_P(States, ResetToInit) { CheckRow(IBV_QPS_RESET, IBV_QPS_INIT, kToInit, 0); }

TEST_P(States, InitToInit) { CheckRow(IBV_QPS_INIT, IBV_QPS_INIT, IBV_QP_STATE, kToInit); }

TEST_P(States, InitToRtr) {
  CheckRow(IBV_QPS_INIT, IBV_QPS_RTR, kToRtr,
           IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX);
}

TEST_P(States, RtrToRts) { CheckRow(IBV_QPS_RTR, IBV_QPS_RTS, kToRts, kOptionalAtRts); }

TEST_P(States, RtsToRts) { CheckRow(IBV_QPS_RTS, IBV_QPS_RTS, IBV_QP_STATE, kOptionalAtRts); }

TEST_P(States, AnyGoesToResetAndAnyButResetToErr) {
  for (const ibv_qp_state from :
       {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
    EXPECT_EQ(Move(In(from), IBV_QPS_RESET), 0) << from;
    EXPECT_EQ(Move(In(from), IBV_QPS_ERR), from == IBV_QPS_RESET ? EINVAL : 0) << from;
  }
}

TEST_P(States, NoStepIsSkippedRepeatedOrTakenBack) {
  EXPECT_EQ(Move(In(IBV_QPS_RESET), IBV_QPS_RTR, attr_, kToRtr), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_INIT), IBV_QPS_RTS, attr_, kToRts), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_RTR), IBV_QPS_RTR), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_RTS), IBV_QPS_INIT, attr_, kToInit), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_ERR), IBV_QPS_INIT, attr_, kToInit), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_ERR), IBV_QPS_RTS), EINVAL);
}

TEST_P(States, ThePortMustExistAndThePathMustStartThere) {
  ibv_qp_attr attr = attr_;
  attr.port_num = attr.ah_attr.port_num = 9;
  EXPECT_EQ(Move(In(IBV_QPS_RESET), IBV_QPS_INIT, attr, kToInit), EINVAL);
  EXPECT_EQ(Move(In(IBV_QPS_INIT), IBV_QPS_RTR, attr, kToRtr), EINVAL);
}

TEST_P(States, OnlyInfiniBandTakesAPathWithoutGrh) {
  ibv_qp_attr attr = attr_;
  attr.ah_attr.is_global = 0;
  const bool roce = a_.Port().link_layer == IBV_LINK_LAYER_ETHERNET;
  EXPECT_EQ(Move(In(IBV_QPS_INIT), IBV_QPS_RTR, attr, kToRtr), roce ? EINVAL : 0);
}

TEST_P(States, AQueryGivesWhatWasSetWithPsnsCutTo24Bits) {
  ibv_qp_attr attr = attr_;
  attr.rq_psn = 0x7abcdef;
  attr.sq_psn = 0x7123456;
  ibv_qp* qp = In(IBV_QPS_RESET);
  Raise(qp, IBV_QPS_RTS, attr);
  const ibv_qp_attr got = Query(qp);
  EXPECT_EQ(got.rq_psn, 0xabcdefU);
  EXPECT_EQ(got.sq_psn, 0x123456U);
  EXPECT_EQ(got.dest_qp_num, attr.dest_qp_num);
  EXPECT_EQ(got.path_mtu, attr.path_mtu);
  EXPECT_EQ(got.timeout, attr.timeout);
  EXPECT_EQ(got.ah_attr.dlid, attr.ah_attr.dlid);
}

using Objects = TwoEnds;

TEST_F(Objects, WhatIsInUseIsBusy) {
  ibv_comp_channel* channel = ibv_create_comp_channel(a_.context);
  ibv_cq* cq = a_.NewCq(1, channel);
  ibv_srq* srq = a_.NewSrq(nullptr);
  ibv_qp_init_attr_ex request = a_.QpRequest(IBV_QPT_RC, srq);
  request.recv_cq = cq;
  ibv_qp* qp = a_.NewQp(request);
  EXPECT_EQ(ibv_destroy_srq(srq), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(cq), EBUSY);
  EXPECT_EQ(ibv_destroy_comp_channel(channel), EBUSY);

  EXPECT_EQ(ibv_destroy_qp(qp), 0);
  EXPECT_EQ(ibv_destroy_srq(srq), 0);
  EXPECT_EQ(ibv_destroy_cq(cq), 0);
  EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
  EXPECT_EQ(ibv_dealloc_pd(a_.pd), EBUSY);
  EXPECT_EQ(ibv_dereg_mr(a_.mr), 0);
  EXPECT_EQ(ibv_dealloc_pd(a_.pd), 0);
}

TEST_F(Objects, SizesPastTheLimitsAreRefused) {
  const ibv_device_attr limits = a_.Limits();
  EXPECT_EQ(ErrorOf(ibv_create_cq(a_.context, limits.max_cqe + 1, nullptr, nullptr, 0)), EINVAL);
  ibv_srq_init_attr srq = {.attr = {.max_wr = limits.max_srq_wr + 2U, .max_sge = 1}};
  EXPECT_EQ(ErrorOf(ibv_create_srq(a_.pd, &srq)), EINVAL);
  ibv_qp_init_attr_ex qp = a_.QpRequest(IBV_QPT_RC);
  qp.cap.max_send_wr = limits.max_qp_wr + 1;
  EXPECT_EQ(ErrorOf(ibv_create_qp_ex(a_.context, &qp)), EINVAL);
}

TEST_F(Objects, AReadDepthOrMtuPastTheLimitIsRefused) {
  ibv_qp* qp = a_.NewQp(a_.QpRequest(IBV_QPT_RC));
  ibv_qp_attr attr = Attributes(b_.Address(), 0x1234);
  Raise(qp, IBV_QPS_INIT, attr);
  attr.path_mtu = static_cast<ibv_mtu>(IBV_MTU_4096 + 1);
  EXPECT_EQ(Move(qp, IBV_QPS_RTR, attr, kToRtr), EINVAL);
  attr.path_mtu = IBV_MTU_1024;
  ASSERT_EQ(Move(qp, IBV_QPS_RTR, attr, kToRtr), 0);
  attr.max_rd_atomic = a_.Limits().max_qp_rd_atom + 1;
  EXPECT_EQ(Move(qp, IBV_QPS_RTS, attr, kToRts), EINVAL);
}

TEST_F(Objects, RemoteWritesNeedLocalWrite) {
  for (const int access : {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC}) {
    EXPECT_EQ(ErrorOf(ibv_reg_mr(a_.pd, a_.buffer.data(), 8, access)), EINVAL);
  }
}

TEST_F(Objects, MemoryMustBeMappedToBeRegistered) {
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(ErrorOf(ibv_reg_mr(a_.pd, page, 4096, IBV_ACCESS_LOCAL_WRITE)), EFAULT);
  munmap(page, 4096);
  EXPECT_EQ(ErrorOf(ibv_reg_mr(a_.pd, page, 4096, IBV_ACCESS_REMOTE_READ)), EFAULT);
}

}  // namespace
}  // namespace conformance
