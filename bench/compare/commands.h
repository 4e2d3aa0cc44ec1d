// The commands of xrcm-bench that start their own clusters. Each takes the parsed command line and
// prints its figures. Failures are thrown; a missed target is a result, not a failure.
#ifndef BENCH_COMPARE_COMMANDS_H_
#define BENCH_COMPARE_COMMANDS_H_

#include "bench/report.h"

namespace xrcm::bench {

void Compare(const Json& request);
void WireUp(const Json& request);
void Scale(const Json& request);
void CountInstructions(const Json& request);

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_COMMANDS_H_
