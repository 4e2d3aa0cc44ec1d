// The daemon's Unix sockets, and accepting connections on any listener. Any thread.
#ifndef DAEMON_SERVICES_SOCKETS_H_
#define DAEMON_SERVICES_SOCKETS_H_

#include <chrono>
#include <functional>
#include <string>

#include "base/fd.h"
#include "daemon/system/systemd.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// The listener that systemd passed as `name`, or else a new one at `path` that every user may
// connect to. The caller must own the directory's lock. Either is non-blocking.
Result<Fd> ListenLocally(Inherited& inherited, const std::string& name, const std::string& path,
                         int type);

// After a failed accept, as when descriptors run out, the connection stays queued and the listener
// stays readable. Trying again at once would spin.
inline constexpr std::chrono::milliseconds kPauseAfterFailedAccept{50};

// Returns a non-blocking socket, or an invalid Fd if nobody is waiting. It logs a failure, with
// `whom`, such as "a peer".
Result<Fd> AcceptConnection(int listener, const char* whom);

// Gives every connection to `take`, until the process ends. `listener` must stay open.
void AcceptOnNewThread(int listener, const char* whom, std::function<void(Fd)> take);

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_SOCKETS_H_
