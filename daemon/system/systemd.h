// The descriptors that systemd holds for the daemon. Any thread, after TakeInherited.
#ifndef DAEMON_SYSTEM_SYSTEMD_H_
#define DAEMON_SYSTEM_SYSTEMD_H_

#include <map>
#include <string>

#include "base/fd.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// The listening sockets and all that earlier daemons parked, by name. Call it once.
using Inherited = std::multimap<std::string, Fd>;
Inherited TakeInherited();

// How many descriptors the store can hold. If there is no store, this is 0 and the calls below do
// nothing.
size_t StoreCapacity();

// Gives the store a copy of `fd`, which the next daemon inherits.
Status Park(const std::string& name, int fd);
Status Unpark(const std::string& name);
// Returns once systemd has carried out the calls before it.
Status AwaitStore();

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_SYSTEMD_H_
