// Starts the ranks of a job on a cluster's nodes: directly, or under an MPI's launcher.

#ifndef SIM_CLI_LAUNCH_H_
#define SIM_CLI_LAUNCH_H_

#include <string>
#include <vector>

#include "sim/cli/layout.h"
#include "sim/cli/options.h"

namespace sim {

// Sets the variables that all ranks of the job share, and returns its nodes.
std::vector<std::string> EnterJob(const ClusterDir& dir, const Job& job);

// After EnterJob, here or in an ancestor: becomes that rank, on its node.
[[noreturn]] void ExecRank(const ClusterDir& dir, int rank,
                           const std::vector<std::string>& command);

// Waits for every rank. Returns the exit code of the first that failed, or 0.
int RunJob(const ClusterDir& dir, const Job& job);

}  // namespace sim

#endif  // SIM_CLI_LAUNCH_H_
