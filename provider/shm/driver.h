// Gives an endpoint its shared-memory rail, as the process's settings and surroundings allow.

#ifndef PROVIDER_SHM_DRIVER_H_
#define PROVIDER_SHM_DRIVER_H_

#include "provider/rail/rail.h"

namespace xrcm::ofi::shm {

// Call it once, when the provider is loaded.
void ReadSettings();
// RailDriver::open_local. Where shared memory is forbidden, the endpoint goes without. Any thread.
Failure OpenLocalRail(const RailOptions& options, Rails& rails);

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_DRIVER_H_
