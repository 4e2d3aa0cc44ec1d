// The main job: every rank sends numbered, checksummed messages to every rank.
#ifndef BENCH_JOB_ALLTOALL_H_
#define BENCH_JOB_ALLTOALL_H_

#include <chrono>
#include <cstdint>

#include "bench/job/layout.h"

namespace xrcm::bench {

struct AllToAllOptions {
  uint64_t rounds = 64;
  double seconds = 0;  // If not 0, in place of `rounds`.
  std::chrono::milliseconds pause{0};
  std::chrono::seconds timeout{0};  // For connecting, and for any wait after that.
  bool json = false;
};

// Runs this rank's part, and returns whether it knows of no fault. Rank 0 prints the totals. It
// takes SIGUSR1 to end the job early, and throws if the job cannot go on.
bool RunAllToAll(const Layout& layout, const AllToAllOptions& options);

}  // namespace xrcm::bench

#endif  // BENCH_JOB_ALLTOALL_H_
