// Runs a job under Open MPI, MPICH or Intel MPI, with its ranks on the simulated nodes and all
// their messages going through the xrcm provider, or else libfabric's verbs;ofi_rxm.

#ifndef SIM_CLI_MPIRUN_H_
#define SIM_CLI_MPIRUN_H_

#include <string>
#include <vector>

#include "sim/cli/layout.h"
#include "sim/cli/options.h"

namespace sim {

// The launcher runs xrcm-sim again through links with these names: in place of ssh, and around
// each rank.
inline constexpr char kMpiAgentName[] = "xrcm-sim-rsh";
inline constexpr char kMpiRankName[] = "xrcm-sim-rank";

int RunMpiJob(const ClusterDir& dir, const Job& job);

// The arguments are [OPTION...] HOST WORD...
[[noreturn]] void ExecMpiAgent(const std::vector<std::string>& arguments);
[[noreturn]] void ExecMpiRank(const std::vector<std::string>& command);

}  // namespace sim

#endif  // SIM_CLI_MPIRUN_H_
