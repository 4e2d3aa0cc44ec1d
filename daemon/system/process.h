// What the kernel says about local processes. Any thread.
#ifndef DAEMON_SYSTEM_PROCESS_H_
#define DAEMON_SYSTEM_PROCESS_H_

#include "base/fd.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// Who connected this Unix socket.
Result<Caller> CallerOf(int socket);

// A descriptor that becomes readable when the process ends. ESRCH if it has, even if another one
// has its pid by now.
Result<Fd> OpenProcess(const Process& process);

Time SinceBoot();

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_PROCESS_H_
