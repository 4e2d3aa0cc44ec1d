#include "base/proc/process_facts.h"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace xrcm {
namespace {

TEST(ProcessFactsTest, FindsTheJobInEitherVersionOfCgroups) {
  EXPECT_EQ(FindSlurmJobInCgroups("0::/system.slice/slurmstepd.scope/job_4711/step_0/user\n"),
            4711U);
  EXPECT_EQ(FindSlurmJobInCgroups("5:pids:/system.slice/slurmd.service\n"
                                  "4:freezer:/slurm_n1/uid_1000/job_12\n"),
            12U);
}

TEST(ProcessFactsTest, FindsNoJobInOtherCgroups) {
  for (const char* cgroups :
       {"", "0::/user.slice/job_5/x\n", "1:cpu:/slurm\n0::/job_5\n", "0::/slurm/job_5x\n",
        "0::/slurm/job_\n", "0::/slurm/job_4294967296/step_0\n"}) {
    EXPECT_EQ(FindSlurmJobInCgroups(cgroups), 0U) << cgroups;
  }
}

TEST(ProcessFactsTest, AProcessCannotHideItsStateBehindItsName) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    prctl(PR_SET_NAME, "a) R (b");
    _exit(raise(SIGSTOP));
  }
  ASSERT_EQ(waitpid(child, nullptr, WUNTRACED), child);
  EXPECT_EQ(ReadProcessState(child), "stopped");
  EXPECT_EQ(ReadProcessState(getpid()), "running");

  kill(child, SIGKILL);
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  EXPECT_EQ(ReadProcessState(child), "");
}

}  // namespace
}  // namespace xrcm
