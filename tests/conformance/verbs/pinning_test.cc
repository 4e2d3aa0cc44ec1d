// What Linux charges against RLIMIT_MEMLOCK, and which memory it refuses to pin.

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <ranges>

#include "tests/conformance/child.h"
#include "tests/conformance/mapping.h"
#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

// Each test is an ordinary user's, who has a limit and no CAP_IPC_LOCK.
class Pinning : public testing::Test {
 protected:
  Pinning() {
    Require(getrlimit(RLIMIT_MEMLOCK, &limit_) == 0, "getrlimit");
    SetCapability(false);
  }
  ~Pinning() override {
    setrlimit(RLIMIT_MEMLOCK, &limit_);
    SetCapability(true);
  }

  // It takes the capability only if the process is permitted to.
  static void SetCapability(bool wanted) {
    __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    syscall(SYS_capget, &header, sets);
    sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    if (wanted) sets[0].effective |= sets[0].permitted & CAP_TO_MASK(CAP_IPC_LOCK);
    syscall(SYS_capset, &header, sets);
  }

  void SetLimit(size_t pages) const {
    const rlimit limit = {pages * kPage, limit_.rlim_max};
    Require(setrlimit(RLIMIT_MEMLOCK, &limit) == 0, "setrlimit");
  }

  // The errno of a registration, which does not stay.
  static int Try(const End& end, void* address, size_t length, int access = kAllAccess) {
    ibv_mr* mr = ibv_reg_mr(end.pd, address, length, access);
    return mr != nullptr ? ibv_dereg_mr(mr) : errno;
  }

  // The pages that the process is charged for: the highest limit that refuses one more.
  size_t Charged(const End& end) {
    const size_t charged =
        *std::ranges::partition_point(std::views::iota(size_t{1}, kMostPages),
                                      [&](size_t pages) {
                                        SetLimit(pages);
                                        return Try(end, memory_.at(0), 1) == ENOMEM;
                                      }) -
        1;
    SetLimit(kMostPages);
    return charged;
  }
  size_t Added() { return Charged(end_) - at_start_; }

  ibv_mr* Register(char* address, size_t length) const {
    return Require(ibv_reg_mr(end_.pd, address, length, kAllAccess), "ibv_reg_mr");
  }

  static constexpr size_t kMostPages = 2048;  // Debian's default of 8 MiB.
  rlimit limit_;
  End end_;
  Mapping memory_{16};
  size_t at_start_ = 0;

 private:
  void SetUp() override { at_start_ = Charged(end_); }
};

TEST_F(Pinning, ARegistrationIsChargedForEachPageThatItTouchesUntilItGoes) {
  ibv_mr* mr = Register(memory_.at(1) - 1, kPage + 2);
  EXPECT_EQ(Added(), 3U);
  ASSERT_EQ(ibv_dereg_mr(mr), 0);
  EXPECT_EQ(Added(), 0U);
}

TEST_F(Pinning, TheSamePagesAreChargedAgainForEachRegistration) {
  for (int i = 0; i < 3; ++i) Register(memory_.at(0), 4 * kPage);
  EXPECT_EQ(Added(), 12U);
}

TEST_F(Pinning, ARegistrationMayReachTheLimitButNotPassIt) {
  SetLimit(at_start_ + 8);
  EXPECT_EQ(Try(end_, memory_.at(0), 8 * kPage + 1), ENOMEM);
  EXPECT_EQ(Try(end_, memory_.at(0), 8 * kPage), 0);
}

TEST_F(Pinning, ALimitOfZeroGivesEperm) {
  SetLimit(0);
  EXPECT_EQ(Try(end_, memory_.at(0), 1), EPERM);
}

TEST_F(Pinning, TheLimitIsCheckedBeforeTheMapping) {
  ASSERT_EQ(munmap(memory_.at(4), kPage), 0);
  SetLimit(at_start_ + 8);
  EXPECT_EQ(Try(end_, memory_.at(0), 9 * kPage), ENOMEM);
  EXPECT_EQ(Try(end_, memory_.at(0), 8 * kPage), EFAULT);
  EXPECT_EQ(Added(), 0U);
}

TEST_F(Pinning, CapIpcLockLiftsTheLimitAsItDoesForMlockButThePagesStillCount) {
  SetLimit(1);
  SetCapability(true);
  const bool exempt = syscall(SYS_mlock, memory_.at(0), 8 * kPage) == 0;
  RecordProperty("exempt", exempt);
  EXPECT_EQ(ErrorOf(ibv_reg_mr(end_.pd, memory_.at(0), 8 * kPage, kAllAccess)),
            exempt ? 0 : ENOMEM);
  SetCapability(false);
  EXPECT_EQ(Added(), exempt ? 8U : 0U);
}

TEST_F(Pinning, AllContextsShareOneCountAndAClosedOneLeavesIt) {
  End other;
  EXPECT_GE(Added(), End::kBufferBytes / kPage);
  other.Close();
  EXPECT_EQ(Added(), 0U);
}

TEST_F(Pinning, AClosedContextCountsForAsLongAsACopyOfItsDescriptorLives) {
  End other;
  const size_t added = Added();
  const int copy = dup(other.context->cmd_fd);
  other.Close();
  EXPECT_EQ(Added(), added);
  close(copy);
  WaitUntil([this] { return Added() == 0; }, "release of the pages");
}

TEST_F(Pinning, AForkedChildStartsWithNothingCharged) {
  Register(memory_.at(0), 16 * kPage);
  Child child([this](const Line& parent) { parent.Write(Charged(End())); });
  // The two buffers may touch a different number of pages.
  EXPECT_NEAR(child.Read<size_t>(), at_start_, 1);
}

TEST_F(Pinning, ReadOnlyMemoryCanBeRegisteredOnlyForReading) {
  ASSERT_EQ(mprotect(memory_.at(8), kPage, PROT_READ), 0);
  EXPECT_EQ(Try(end_, memory_.at(0), 16 * kPage, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  EXPECT_EQ(Try(end_, memory_.at(0), 16 * kPage, IBV_ACCESS_REMOTE_READ), 0);
}

TEST_F(Pinning, AnInaccessiblePageInTheMiddleIsRefused) {
  ASSERT_EQ(mprotect(memory_.at(8), kPage, PROT_NONE), 0);
  EXPECT_EQ(Try(end_, memory_.at(0), 16 * kPage), EFAULT);
}

TEST_F(Pinning, AReadOnlyFileMappingIsRefusedIfItIsShared) {
  const DomainFile file;
  ASSERT_EQ(ftruncate(file.fd, kPage), 0);
  for (const auto& [sharing, error] : {std::pair(MAP_SHARED, EFAULT), std::pair(MAP_PRIVATE, 0)}) {
    const Mapping mapping(1, PROT_READ, sharing, file.fd);
    EXPECT_EQ(Try(end_, mapping.at(0), kPage, IBV_ACCESS_REMOTE_READ), error);
  }
}

TEST_F(Pinning, WritableSharedMemoryCanBeRegisteredUpToTheEndOfItsFile) {
  const DomainFile file;
  ASSERT_EQ(ftruncate(file.fd, kPage), 0);
  const Mapping mapping(2, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd);
  EXPECT_EQ(Try(end_, mapping.at(0), kPage), 0);
  EXPECT_EQ(Try(end_, mapping.at(0), 2 * kPage), EFAULT);
}

TEST_F(Pinning, RegisteringFaultsEveryPageIn) {
  Register(memory_.at(0), 16 * kPage);
  unsigned char resident[16];
  ASSERT_EQ(mincore(memory_.at(0), 16 * kPage, resident), 0);
  EXPECT_EQ(std::ranges::count(resident, 1), 16);
}

// Each queue pins its ring, and a page for its doorbell record. mlx5_ib shares that page among 64
// queues of a context, so on an adapter it is usually pinned already.
class MlxXrcPinning : public Pinning {
 protected:
  // The pages of the one queue that was made since the last call, less its doorbell's.
  size_t RingPages() {
    const size_t added = Added();
    at_start_ += added;
    return added - !std::string(end_.context->device->name).starts_with("mlx");
  }
};

TEST_F(MlxXrcPinning, QueuesAreChargedForTheirRings) {
  end_.NewCq(1000);
  EXPECT_EQ(RingPages() * kPage, 1024U * 64);
  ibv_qp_init_attr_ex request = end_.QpRequest(IBV_QPT_XRC_SEND);
  request.cap.max_send_wr = 256;
  end_.NewQp(request);
  EXPECT_EQ(RingPages() * kPage, 2048U * 64);
  request = end_.QpRequest(IBV_QPT_RC);
  request.cap.max_recv_wr = 1024;
  end_.NewQp(request);
  EXPECT_EQ(RingPages() * kPage, 256U * 64 + 1024 * 16);
  end_.NewSrq(end_.OpenDomain(), nullptr, 1000);
  EXPECT_EQ(RingPages() * kPage, 2048U * 64);
}

TEST_F(MlxXrcPinning, DestroyedQueuesAreNotCharged) {
  EXPECT_EQ(ibv_destroy_cq(end_.NewCq(1000)), 0);
  EXPECT_EQ(ibv_destroy_qp(end_.NewQp(end_.QpRequest(IBV_QPT_XRC_SEND))), 0);
  EXPECT_EQ(ibv_destroy_srq(end_.NewSrq(nullptr)), 0);
  EXPECT_EQ(Added(), 0U);
}

TEST_F(MlxXrcPinning, AtTheLimitOnlyAReceiveQpCanBeMade) {
  SetLimit(at_start_);
  ibv_qp_init_attr_ex qp = end_.QpRequest(IBV_QPT_XRC_SEND);
  ibv_srq_init_attr srq = {.attr = {.max_wr = 8, .max_sge = 1}};
  EXPECT_EQ(ErrorOf(ibv_create_cq(end_.context, 8, nullptr, nullptr, 0)), ENOMEM);
  EXPECT_EQ(ErrorOf(ibv_create_qp_ex(end_.context, &qp)), ENOMEM);
  EXPECT_EQ(ErrorOf(ibv_create_srq(end_.pd, &srq)), ENOMEM);
  end_.NewReceiveQp(end_.OpenDomain());
  EXPECT_EQ(Added(), 0U);
}

}  // namespace
}  // namespace conformance
