// Pinning where softhca does not do as Linux 6.1 does. verbs/ has the rules that they share.

#include <linux/magic.h>
#include <sys/vfs.h>

#include "tests/conformance/fabric/fixture.h"
#include "tests/conformance/mapping.h"

namespace conformance {
namespace {

using SoftPinning = Fabric;

TEST_F(SoftPinning, AnAccessToAReplacedPageFailsAndSaysWhyOnce) {
  End &a = On(0), &b = On(1);
  const Mapping memory(1);
  const ibv_mr* mr = Require(ibv_reg_mr(b.pd, memory.at(0), kPage, kAllAccess), "ibv_reg_mr");
  ASSERT_EQ(madvise(memory.at(0), kPage, MADV_DONTNEED), 0);
  for (const bool first : {true, false}) {
    Link link(a, b, kXrc);
    link.remote = {link.remote.srqn, mr->rkey, reinterpret_cast<uintptr_t>(mr->addr)};
    testing::internal::CaptureStderr();
    EXPECT_EQ(link.Connect().Run(kWrite), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(testing::internal::GetCapturedStderr().find("unmapped or freed") != std::string::npos,
              first);
  }
}

// Linux does so from 6.5 on.
TEST_F(SoftPinning, ADeviceMayNotWriteToASharedMappingOfAFileOnDisk) {
  const End& end = On(0);
  for (const char* directory : {"/var/tmp", "/dev/shm"}) {
    const int file = open(directory, O_TMPFILE | O_RDWR, 0600);
    struct statfs system;
    Require(file >= 0 && ftruncate(file, kPage) == 0 && fstatfs(file, &system) == 0, directory);
    const Mapping shared(1, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    const Mapping copy(1, PROT_READ | PROT_WRITE, MAP_PRIVATE, file);
    close(file);
    EXPECT_EQ(ErrorOf(ibv_reg_mr(end.pd, shared.at(0), kPage, IBV_ACCESS_LOCAL_WRITE)),
              system.f_type == TMPFS_MAGIC ? 0 : EFAULT);
    EXPECT_EQ(ErrorOf(ibv_reg_mr(end.pd, shared.at(0), kPage, IBV_ACCESS_REMOTE_READ)), 0);
    EXPECT_EQ(ErrorOf(ibv_reg_mr(end.pd, copy.at(0), kPage, IBV_ACCESS_LOCAL_WRITE)), 0);
  }
}

// Linux refuses this from 6.2 on, so testhca's kernel cannot confirm it.
TEST_F(SoftPinning, AnInaccessiblePageIsRefusedEvenForReading) {
  const Mapping memory(1, PROT_NONE);
  EXPECT_EQ(ErrorOf(ibv_reg_mr(On(0).pd, memory.at(0), kPage, IBV_ACCESS_REMOTE_READ)), EFAULT);
}

}  // namespace
}  // namespace conformance
