// To park a descriptor is to give a copy to systemd's descriptor store, which hands it to the next
// daemon. These are the names under which a domain's descriptors are parked: "DOMAIN.ROLE.SERIAL".
// Every later release reads them. Any thread.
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
  kAdopting = 'a',  // A context that holds every QP which had a row when a daemon started.
  kRotated = 'r',   // A context that holds those of the adopted QPs that a rotation kept.
};

// A slot is the room for one descriptor in the store. A domain parks its file, its creating context
// and its adopting context, and during a rotation a second adopting context. An adoption may need
// one more slot, but domains are adopted one at a time, so one spare slot serves them all. At
// other times Park uses it for its test.
inline constexpr size_t kSlotsPerDomain = 4;
inline constexpr size_t kSpareSlots = 1;

// A domain's serial numbers keep rising from one daemon to the next.
std::string ParkedName(DomainId domain, Role role, uint64_t serial);

struct Parked {
  std::string name;
  Role role;
  uint64_t serial = 0;
  Fd fd;
};

// Moves the descriptors that have such a name out of `inherited`.
std::map<DomainId, std::vector<Parked>> TakeParked(Inherited& inherited);

// Removes descriptors from the store, and waits until systemd has closed its copies. The slow
// destruction of their QPs then happens in the thread that closes this process's copies, and not in
// systemd.
Status Unpark(const std::vector<Parked>& parked);

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_PARKED_H_
