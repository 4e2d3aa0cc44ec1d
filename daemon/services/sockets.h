// The daemon's Unix sockets.
#ifndef DAEMON_SERVICES_SOCKETS_H_
#define DAEMON_SERVICES_SOCKETS_H_

#include <string>

#include "base/fd.h"
#include "daemon/system/systemd.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// The listener that systemd passed as `name`, or else a new one at `path` that every user may
// connect to. The caller must own the directory's lock. Either is non-blocking.
Result<Fd> ListenLocally(Inherited& inherited, const std::string& name, const std::string& path,
                         int type);

// Returns an invalid Fd if nobody is waiting. When descriptors run out, it logs that and pauses, so
// that its caller does not spin.
Fd AcceptCaller(int listener);

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_SOCKETS_H_
