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

// Gives the store a copy of `fd`, which the next daemon inherits, and returns once systemd has
// dealt with it. systemd tells nobody when it drops a descriptor, because the store is full or
// because SELinux refuses it the file. So this tests for that, in a spare slot. A drop is no error,
// since only a restart needs the store, but it is remembered until the name is unparked.
Status Park(const std::string& name, int fd);
Status Unpark(const std::string& name);
// Returns once systemd has carried out the calls before it.
Status AwaitStore();

// Gives false if the store would drop `fd`, which is remembered until the next such test.
Result<bool> TryStore(int fd);
// A sentence for the operator while any drop is remembered; otherwise empty.
std::string StoreFault();
// Whether there is a store, and no drop is remembered. This takes no lock.
bool StoreKeepsDomains();

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_SYSTEMD_H_
