// What the library costs a rank that does nothing.
#ifndef BENCH_JOB_FOOTPRINT_H_
#define BENCH_JOB_FOOTPRINT_H_

#include <chrono>

#include "bench/job/layout.h"
#include "bench/report.h"

namespace xrcm::bench {

// Attaches, connects to every rank, and idles. Rank 0 gets its own figures. Failures are thrown.
Json MeasureFootprint(const Layout& layout, double idle_seconds, std::chrono::seconds timeout);

}  // namespace xrcm::bench

#endif  // BENCH_JOB_FOOTPRINT_H_
