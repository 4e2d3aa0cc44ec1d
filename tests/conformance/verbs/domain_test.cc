// The kernel's rules for XRC domains, shared receive QPs, and the life of a context's objects.

#include <sys/stat.h>

#include <cstdlib>

#include "tests/conformance/child.h"
#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

class XrcDomain : public TwoEnds {
 protected:
  // Whether the two handles are on one domain.
  bool Same(ibv_xrcd* of_a, ibv_xrcd* of_b) {
    return b_.OpenQp(Require(of_b, "open"), a_.NewReceiveQp(Require(of_a, "open"))->qp_num);
  }

  DomainFile file_;
};

TEST_F(XrcDomain, AMissingOneGivesEagainWithoutCreate) {
  EXPECT_EQ(ErrorOf(a_.OpenDomain(file_.fd, 0)), EAGAIN);
  EXPECT_EQ(ErrorOf(a_.OpenDomain(file_.fd, O_EXCL)), EAGAIN);
}

TEST_F(XrcDomain, AnExistingOneGivesEinvalWithExcl) {
  ASSERT_EQ(ErrorOf(a_.OpenDomain(file_.fd, O_CREAT | O_EXCL)), 0);
  EXPECT_EQ(ErrorOf(b_.OpenDomain(file_.fd, O_CREAT | O_EXCL)), EINVAL);
  EXPECT_EQ(ErrorOf(b_.OpenDomain(file_.fd, O_EXCL)), EINVAL);
}

TEST_F(XrcDomain, IsNamedByItsInode) {
  const int again = open(("/proc/self/fd/" + std::to_string(file_.fd)).c_str(), O_RDONLY);
  ibv_xrcd* first = a_.OpenDomain(file_.fd);
  EXPECT_TRUE(Same(first, b_.OpenDomain(again, 0)));
  EXPECT_FALSE(Same(first, b_.OpenDomain(DomainFile().fd)));
  close(again);
}

TEST_F(XrcDomain, WithoutAFileIsAlwaysNew) {
  EXPECT_FALSE(Same(a_.OpenDomain(-1), b_.OpenDomain(-1)));
}

TEST_F(XrcDomain, RefusesAClosedOrPathOnlyDescriptor) {
  const int fd = open("/", O_PATH);
  EXPECT_EQ(ErrorOf(a_.OpenDomain(fd)), EBADF);
  close(fd);
  EXPECT_EQ(ErrorOf(a_.OpenDomain(fd)), EBADF);
}

TEST_F(XrcDomain, NeedsExactlyItsTwoMaskBits) {
  for (const uint32_t mask : {0, 1, 2, 7}) {
    ibv_xrcd_init_attr attr = {mask, file_.fd, O_CREAT};
    EXPECT_EQ(ibv_open_xrcd(a_.context, &attr), nullptr) << mask;
  }
}

TEST_F(XrcDomain, PinsTheInodeOfADeletedDirectory) {
  std::string path = testing::TempDir() + "domain.XXXXXX";
  Require(mkdtemp(path.data()), "mkdtemp");
  int fd = open(path.c_str(), O_RDONLY);
  ASSERT_EQ(ErrorOf(a_.OpenDomain(fd)), 0);
  close(fd);
  rmdir(path.c_str());

  ASSERT_EQ(mkdir(path.c_str(), 0700), 0);
  fd = open(path.c_str(), O_RDONLY);
  EXPECT_EQ(ErrorOf(b_.OpenDomain(fd, 0)), EAGAIN);
  close(fd);
  rmdir(path.c_str());
}

TEST_F(XrcDomain, LivesUntilItsLastHandleCloses) {
  ibv_xrcd* first = a_.OpenDomain(file_.fd);
  ibv_xrcd* second = b_.OpenDomain(file_.fd);
  ASSERT_EQ(ibv_close_xrcd(first), 0);
  EXPECT_EQ(ErrorOf(a_.OpenDomain(file_.fd, O_CREAT | O_EXCL)), EINVAL);
  ASSERT_EQ(ibv_close_xrcd(second), 0);
  EXPECT_EQ(ErrorOf(a_.OpenDomain(file_.fd, 0)), EAGAIN);
}

TEST_F(XrcDomain, IsBusyOnlyThroughTheHandleThatMadeAnObject) {
  ibv_xrcd* used = a_.OpenDomain(file_.fd);
  ibv_xrcd* other = a_.OpenDomain(file_.fd);
  ibv_srq* srq = a_.NewSrq(used);
  EXPECT_EQ(ibv_close_xrcd(used), EBUSY);
  ibv_qp* qp = a_.NewReceiveQp(used);
  EXPECT_EQ(ibv_close_xrcd(other), 0);
  ASSERT_EQ(ibv_destroy_srq(srq), 0);
  EXPECT_EQ(ibv_close_xrcd(used), EBUSY);
  ASSERT_EQ(ibv_destroy_qp(qp), 0);
  EXPECT_EQ(ibv_close_xrcd(used), 0);
}

// Opened handles are released by closing their context, since mlx5 crashes on the other way.
class XrcSharedQp : public TwoEnds {
 protected:
  bool Exists(uint32_t qpn) {
    const End observer;
    return observer.OpenQp(observer.OpenDomain(file_.fd), qpn) != nullptr;
  }

  DomainFile file_;
  ibv_xrcd* of_a_ = Require(a_.OpenDomain(file_.fd), "ibv_open_xrcd");
  ibv_xrcd* of_b_ = Require(b_.OpenDomain(file_.fd), "ibv_open_xrcd");
  ibv_qp* created_ = a_.NewReceiveQp(of_a_);
  const uint32_t qpn_ = created_->qp_num;
};

TEST_F(XrcSharedQp, AnOpenedHandleHasNoStateAndKeepsItsDomainHandleBusy) {
  const ibv_qp* opened = Require(b_.OpenQp(of_b_, qpn_), "ibv_open_qp");
  EXPECT_EQ(opened->qp_num, qpn_);
  EXPECT_EQ(opened->state, IBV_QPS_UNKNOWN);
  EXPECT_EQ(opened->pd, nullptr);
  EXPECT_EQ(opened->send_cq, nullptr);
  EXPECT_EQ(opened->recv_cq, nullptr);
  EXPECT_EQ(ibv_close_xrcd(of_b_), EBUSY);
}

TEST_F(XrcSharedQp, OnlyAReceiveQpOfTheDomainOpens) {
  EXPECT_EQ(ErrorOf(b_.OpenQp(of_b_, 0xfffffe)), EINVAL);
  EXPECT_EQ(ErrorOf(b_.OpenQp(b_.OpenDomain(), qpn_)), EINVAL);
  for (const ibv_qp_type type : {IBV_QPT_XRC_SEND, IBV_QPT_RC}) {
    EXPECT_EQ(ErrorOf(b_.OpenQp(of_b_, a_.NewQp(a_.QpRequest(type))->qp_num)), EINVAL);
  }
}

TEST_F(XrcSharedQp, OpeningNeedsTheNumberTheDomainAndTheType) {
  constexpr uint32_t kAll = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  ibv_qp_open_attr attr = {kAll, qpn_, of_b_, nullptr, IBV_QPT_XRC_SEND};
  EXPECT_EQ(ErrorOf(ibv_open_qp(b_.context, &attr)), EINVAL);
  for (const uint32_t bit : {IBV_QP_OPEN_ATTR_NUM, IBV_QP_OPEN_ATTR_XRCD, IBV_QP_OPEN_ATTR_TYPE}) {
    attr = {kAll & ~bit, qpn_, of_b_, nullptr, IBV_QPT_XRC_RECV};
    EXPECT_EQ(ibv_open_qp(b_.context, &attr), nullptr) << bit;
  }
}

TEST_F(XrcSharedQp, EveryHandleModifiesAndQueriesTheOneQp) {
  Raise(b_.OpenQp(of_b_, qpn_), IBV_QPS_RTR, Attributes(b_.Address(), 0x1234));
  EXPECT_EQ(created_->state, IBV_QPS_RESET);
  EXPECT_EQ(StateOf(created_), IBV_QPS_RTR);
  EXPECT_EQ(Query(created_).dest_qp_num, 0x1234U);
}

TEST_F(XrcSharedQp, OutlivesItsCreatorsHandleAndGoesWithTheLast) {
  ibv_qp* opened = b_.OpenQp(of_b_, qpn_);
  Raise(created_, IBV_QPS_RTR, Attributes(b_.Address(), 0x1234));
  ASSERT_EQ(ibv_destroy_qp(created_), 0);
  EXPECT_EQ(StateOf(opened), IBV_QPS_RTR);
  b_.Close();
  EXPECT_FALSE(Exists(qpn_));
}

TEST_F(XrcSharedQp, OutlivesAnOpenedHandle) {
  ASSERT_NE(b_.OpenQp(of_b_, qpn_), nullptr);
  b_.Close();
  EXPECT_TRUE(Exists(qpn_));
  ASSERT_EQ(ibv_destroy_qp(created_), 0);
  EXPECT_FALSE(Exists(qpn_));
}

TEST_F(XrcSharedQp, OnlyTheCreatorsHandleGetsEvents) {
  ibv_qp* opened = b_.OpenQp(of_b_, qpn_);
  const End far;
  ibv_qp* sender = far.NewQp(far.QpRequest(IBV_QPT_XRC_SEND));
  Raise(created_, IBV_QPS_RTR, Attributes(far.Address(), sender->qp_num));
  Raise(sender, IBV_QPS_RTS, Attributes(a_.Address(), qpn_));
  ASSERT_EQ(far.Post(sender, {.srqn = 0xfffffe}), 0);
  ASSERT_EQ(Next(far.cq).status, IBV_WC_REM_INV_REQ_ERR);

  EXPECT_EQ(NextEvent(a_.context).element.qp, created_);
  EXPECT_EQ(StateOf(opened), IBV_QPS_ERR);
  EXPECT_FALSE(Readable(b_.context->async_fd));
}

TEST_F(XrcSharedQp, LivesAsLongAsAnyCopyOfCmdFd) {
  const int first = dup(a_.context->cmd_fd), second = dup(first);
  a_.Close();
  close(first);
  EXPECT_TRUE(Exists(qpn_));
  close(second);
  EXPECT_FALSE(Exists(qpn_));
}

TEST_F(XrcSharedQp, IsNotKeptByAsyncFd) {
  const int copy = dup(a_.context->async_fd);
  a_.Close();
  EXPECT_FALSE(Exists(qpn_));
  close(copy);
}

TEST_F(XrcSharedQp, IsKeptByAForkedChild) {
  Child child([](const Line&) { Idle(); });
  a_.Close();
  EXPECT_TRUE(Exists(qpn_));
  child.Kill();
  EXPECT_FALSE(Exists(qpn_));
}

TEST_F(XrcSharedQp, GoesWhenItsOnlyHolderIsKilled) {
  Child child([this](const Line& parent) {
    const End end;
    parent.Write(end.NewReceiveQp(end.OpenDomain(file_.fd))->qp_num);
    Idle();
  });
  const auto qpn = child.Read<uint32_t>();
  EXPECT_TRUE(Exists(qpn));
  child.Kill();
  EXPECT_FALSE(Exists(qpn));
}

TEST_F(XrcSharedQp, CarriesTrafficThroughAnAdoption) {
  ibv_srq* srq = b_.NewSrq(of_b_);
  const End far;
  ibv_qp* sender = far.NewQp(far.QpRequest(IBV_QPT_XRC_SEND));
  Raise(created_, IBV_QPS_RTR, Attributes(far.Address(), sender->qp_num));
  Raise(sender, IBV_QPS_RTS, Attributes(a_.Address(), qpn_));
  const auto crosses = [&] {
    b_.PostReceive(srq);
    return far.Post(sender, b_.AsRemote(srq)) == 0 && Next(far.cq).status == IBV_WC_SUCCESS &&
           Next(b_.cq).qp_num == qpn_;
  };

  const int parked = dup(a_.context->cmd_fd);
  a_.Close();
  EXPECT_TRUE(crosses());
  const End successor;
  ASSERT_NE(successor.OpenQp(successor.OpenDomain(file_.fd, 0), qpn_), nullptr);
  close(parked);
  EXPECT_TRUE(crosses());
}

}  // namespace
}  // namespace conformance
