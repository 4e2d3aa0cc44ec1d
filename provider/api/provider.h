// The provider's start-up, its settings, and the way to its rails. Any thread.

#ifndef PROVIDER_API_PROVIDER_H_
#define PROVIDER_API_PROVIDER_H_

#include <cstddef>
#include <memory>

#include "provider/common/log.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

// From the FI_XRCM_* variables; `fi_info -g xrcm` describes them.
struct Settings {
  size_t receive_buffers = 256;
  size_t cached_registrations = 256;
  size_t cached_bytes = size_t{1} << 30;
  size_t unexpected_bytes = 64 << 20;
  size_t timeout_ms = 300'000;
  bool yield = false;
  bool shared_memory = true;
};

// Reads the settings, and returns the provider's entry points for libfabric. Call it first.
fi_provider* InitProvider(RailDriver driver);

const Settings& settings();

// Why this process could not open a rail, if it could not. If it could, `own` gets this node's
// name.
Failure ProbeRail(Address& own);
// It may wait for the daemon. A `service` of 0 is none.
Failure OpenRails(uint32_t service, Rails& rails);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_PROVIDER_H_
