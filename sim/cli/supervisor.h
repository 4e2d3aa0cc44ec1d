// Keeps a cluster up for as long as something runs in it, and then removes every trace.
//
//   the caller ── supervisor ─┬─ body      (stays in the caller's process group, with its terminal)
//                             ├─ broker
//                             └─ daemons
//
// The caller and the supervisor are in different process groups and watch each other, so that
// either cleans up when the other is killed.

#ifndef SIM_CLI_SUPERVISOR_H_
#define SIM_CLI_SUPERVISOR_H_

#include <functional>

#include "sim/cli/layout.h"
#include "sim/cli/options.h"

namespace sim {

// Runs `body` in a process of its own once the cluster is ready, and returns its exit code.
int WithCluster(const ClusterOptions& options, const std::function<int(const ClusterDir&)>& body);

}  // namespace sim

#endif  // SIM_CLI_SUPERVISOR_H_
