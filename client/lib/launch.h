// What the launcher's variables say about this process. Any thread.
#ifndef CLIENT_LIB_LAUNCH_H_
#define CLIENT_LIB_LAUNCH_H_

#include "client/lib/rpc/messages.h"

namespace xrcm::client {

// Its Slurm job and MPI rank. The daemon only shows these, so a value that makes no sense is left
// out and is no error.
Launch FindLaunch();

// The option, or else the variable.
Result<uint32_t> ChooseExpectedNodes(const xrcm_options& options);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_LAUNCH_H_
