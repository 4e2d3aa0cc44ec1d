// The provider as libfabric knows it: its record, which logging needs, and its settings. Any
// thread.

#ifndef PROVIDER_PROVIDER_H_
#define PROVIDER_PROVIDER_H_

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include <cerrno>
#include <cstddef>

namespace xrcm::ofi {

inline constexpr char kProviderName[] = "xrcm";

extern fi_provider provider;

// From the FI_XRCM_* variables; `fi_info -g xrcm` describes them.
struct Settings {
  size_t receive_buffers = 256;
  size_t cached_registrations = 256;
  size_t cached_bytes = size_t{1} << 30;
  size_t timeout_ms = 300'000;
  bool yield = false;
};

const Settings& settings();

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROVIDER_H_
