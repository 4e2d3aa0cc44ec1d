#include "provider/common/domain_name.h"

#include <string_view>

#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

// Domains are keyed by user too. Launches can share one, since the daemon picks their ranks.
constexpr char kSharedDomain[] = "libfabric";

// The Slurm job's number, if every rank of the launch is sure to find the same one. Else empty.
std::string_view FindSlurmJob() {
  constexpr std::string_view kSrunPrefix = "slurm.pmix.";  // Then JOB.STEP.
  std::string_view launch = ReadVariable("PMIX_NAMESPACE");
  // srun gives all ranks Slurm's variables, and MPICH's launcher passes on its whole environment.
  if (launch.empty()) return ReadVariable("SLURM_JOB_ID");
  // Open MPI's mpirun does not: ranks that it starts through ssh have none of them.
  if (!launch.starts_with(kSrunPrefix)) return {};
  launch.remove_prefix(kSrunPrefix.size());
  return launch.substr(0, launch.find('.'));
}

}  // namespace

std::string ChooseDomainName() {
  if (const std::string_view name = ReadVariable("XRCM_DOMAIN"); !name.empty()) {
    return std::string(name);
  }
  const std::string_view job = FindSlurmJob();
  // The epilog finds a job's domains by the prefix "JOB.".
  return job.empty() ? kSharedDomain : std::string(job) + ".mpi";
}

}  // namespace xrcm::ofi
