// Opens an endpoint's rails over XRC: all of its node's, or those that XRCM_RAIL names. These are
// the two functions of a RailDriver. Any thread may call them, and both may wait for the daemon.

#ifndef PROVIDER_RAIL_XRC_RAILS_H_
#define PROVIDER_RAIL_XRC_RAILS_H_

#include "provider/rail/rail.h"

namespace xrcm::ofi {

Failure ProbeXrcRails(const RailOptions& options, Address& own);
// One rail that works is enough. While none does and a port is down, it waits, up to the timeout.
Failure OpenXrcRails(const RailOptions& options, Rails& rails);

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_XRC_RAILS_H_
