// What the launcher's variables say about this process. Any thread.
#ifndef CLIENT_LIB_LAUNCH_H_
#define CLIENT_LIB_LAUNCH_H_

#include "client/lib/rpc/messages.h"

namespace xrcm::client {

// Its Slurm job and MPI rank. The daemon only shows these, so a value that makes no sense is left
// out and is no error.
Launch FindLaunch();

// What may be done before it is asked for.
struct Hints {
  uint32_t expected_nodes = 0;
  std::vector<std::string> connect_ahead;
};
// Each is the option, or else its variable.
Result<Hints> ChooseHints(const xrcm_options& options);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_LAUNCH_H_
