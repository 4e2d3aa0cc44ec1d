// What the ranks of each measurement do. Every rank of the simulated job calls the same one with
// the same task, and rank 0's result is used. Times are in seconds, one for each round, and the
// sides take turns so that a change in the machine's load meets them all. Failures are thrown.
#ifndef BENCH_COMPARE_ROLES_H_
#define BENCH_COMPARE_ROLES_H_

#include "bench/compare/group.h"
#include "bench/report.h"

namespace xrcm::bench {

// One rank. Takes "rounds" and "messages"; gives the time for a message as "ours" and "raw".
Json MessageRateRole(Group& group, const Json& task);

// One rank, under callgrind. Takes "messages", and sends so many within each of five calls of
// XrcmCountedPass: with raw verbs, with the library's post and poll, with its receives too, and the
// first two again with one request in 16 signalled.
Json InstructionsRole(Group& group, const Json& task);

// Two nodes of one rank. Takes "rounds"; gives "resolve", "empty_call", "health_check",
// "cached_resolve", "connect" and "floor".
Json ControlRole(Group& group, const Json& task);

// Any layout. Takes "rounds"; gives "ours", "rc" and "daemonless", and each one's QPs in "qps".
Json WireUpRole(Group& group, const Json& task);

// One rank, whose daemon takes n1, n2, ... for its peers and dials them at "port" on loopback.
// Takes "peers" and "ranks_per_node"; gives single figures.
Json ScaleRole(Group& group, const Json& task);

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_ROLES_H_
