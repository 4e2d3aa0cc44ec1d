// Benchmarks between the two ranks of a job. Rank 0 gets the figures. Failures are thrown.
#ifndef BENCH_JOB_PAIR_H_
#define BENCH_JOB_PAIR_H_

#include <chrono>
#include <cstdint>

#include "bench/job/layout.h"
#include "bench/report.h"

namespace xrcm::bench {

struct PairOptions {
  uint32_t bytes = 8;
  double seconds = 1;
  std::chrono::seconds timeout{0};
};

// Half of a round trip of sends.
Json MeasureLatency(const Layout& layout, const PairOptions& options);
// Sends in one direction, timed until the receiver says that it has them all.
Json MeasureRate(const Layout& layout, const PairOptions& options);

}  // namespace xrcm::bench

#endif  // BENCH_JOB_PAIR_H_
