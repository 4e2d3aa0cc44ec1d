// The names under which a domain's descriptors are parked: "DOMAIN.ROLE.SERIAL". Every later
// release reads them. Any thread.
#ifndef DAEMON_DEVICE_PARKED_H_
#define DAEMON_DEVICE_PARKED_H_

#include <map>
#include <string>
#include <vector>

#include "base/fd.h"
#include "daemon/core/types.h"
#include "daemon/system/systemd.h"

namespace xrcm::daemon {

enum class Role : char {
  kFile = 'f',      // The memfd whose inode names the XRC domain.
  kCreating = 'c',  // A context that holds the QPs which one daemon created.
  kAdopting = 'a',  // One that holds every QP which had a row when a daemon started.
  kRotated = 'r',   // One that holds the survivors of those.
};

// A file, a creating context and, during a rotation, two adopting ones. An adoption may need one
// more, but only one domain is adopted at a time.
inline constexpr size_t kSlotsPerDomain = 4;
inline constexpr size_t kSpareSlots = 1;

// Serial numbers rise through all the daemons that hold a domain.
std::string ParkedName(DomainId domain, Role role, uint64_t serial);

struct Parked {
  std::string name;
  Role role;
  uint64_t serial = 0;
  Fd fd;
};

// Takes out of `inherited` what has such a name.
std::map<DomainId, std::vector<Parked>> TakeParked(Inherited& inherited);

// Removes descriptors from the store, and waits for that. So the kernel tears their QPs down in the
// thread that closes this process's copies, and not in systemd.
Status Unpark(const std::vector<Parked>& parked);

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_PARKED_H_
