// What the library costs a rank that does nothing.
#ifndef CLIENT_BENCH_JOB_FOOTPRINT_H_
#define CLIENT_BENCH_JOB_FOOTPRINT_H_

#include <chrono>

#include "client/bench/job/layout.h"
#include "client/bench/report.h"

namespace xrcm::bench {

// Attaches, connects to every rank, and idles. Rank 0 gets its own figures. Failures are thrown.
Json MeasureFootprint(const Layout& layout, double idle_seconds, std::chrono::seconds timeout);

}  // namespace xrcm::bench

#endif  // CLIENT_BENCH_JOB_FOOTPRINT_H_
