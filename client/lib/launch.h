// Which Slurm job and MPI rank this process is, according to its launcher's variables. The daemon
// only shows these, so a value that makes no sense is left out and is no error. Any thread.
#ifndef CLIENT_LIB_LAUNCH_H_
#define CLIENT_LIB_LAUNCH_H_

#include "client/lib/rpc/messages.h"

namespace xrcm::client {

Launch FindLaunch();

}  // namespace xrcm::client

#endif  // CLIENT_LIB_LAUNCH_H_
