// Chooses the xrcm domain of this process's endpoints. Any thread.
//
// Endpoints reach each other only within a domain, and MPI lets a launch talk to those that it
// spawns or connects to. So the domain is wider than libxrcm's default, which is one launch.

#ifndef PROVIDER_COMMON_DOMAIN_NAME_H_
#define PROVIDER_COMMON_DOMAIN_NAME_H_

#include <string>

namespace xrcm::ofi {

// $XRCM_DOMAIN, else "JOB.mpi" for the Slurm job, else the one that a user's other programs share.
std::string ChooseDomainName();

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_DOMAIN_NAME_H_
