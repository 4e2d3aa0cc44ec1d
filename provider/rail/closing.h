// Ends what an XRC rail has of libxrcm, even if the daemon is down. Any thread may call these, and
// both may wait for the daemon.

#ifndef PROVIDER_RAIL_CLOSING_H_
#define PROVIDER_RAIL_CLOSING_H_

#include <xrcm/xrcm.h>

namespace xrcm::ofi {

// Afterwards the device writes to none of the queue's buffers, and sends to it fail.
void DestroyQueue(xrcm_queue* queue);

// A domain that the daemon cannot release stays open, which lets libxrcm tell the daemon of the
// queue's end later. The next call that does reach the daemon closes it too.
void CloseDomain(xrcm_domain* domain);

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_CLOSING_H_
