#include "provider/provider.h"

#include "provider/fabric.h"
#include "provider/info.h"

namespace xrcm::ofi {
namespace {

Settings current_settings;

void ReadSettings() {
  const auto read_size = [](const char* name, size_t* value, const char* help) {
    fi_param_define(&provider, name, FI_PARAM_SIZE_T, "%s (default: %zu)", help, *value);
    fi_param_get(&provider, name, value);
  };
  read_size("rx_buffers", &current_settings.receive_buffers,
            "Receive buffers of 16 KiB that an endpoint shares among all its peers, 16 to 16384");
  read_size("mr_cache_count", &current_settings.cached_registrations,
            "Registrations of large buffers that an endpoint keeps; 0 turns the cache off");
  read_size("mr_cache_bytes", &current_settings.cached_bytes,
            "Bytes that the registrations which an endpoint keeps may pin");
  read_size("timeout_ms", &current_settings.timeout_ms,
            "How long to try to reach a peer, 1 to 600000");

  int yield = 0;
  fi_param_define(&provider, "yield", FI_PARAM_BOOL,
                  "Yield the CPU after each empty poll, for more ranks than cores (default: no)");
  fi_param_get(&provider, "yield", &yield);
  current_settings.yield = yield != 0;
}

}  // namespace

fi_provider provider = {
    .version = FI_VERSION(0, 2),
    // libfabric hides a provider from callers that ask for a later version than this. Its binary
    // interface only grows, so this is the newest release tested, not that of the headers.
    .fi_version = FI_VERSION(2, 6),
    .name = kProviderName,
    .getinfo = GetInfo,
    .fabric = Fabric::Open,
    .cleanup = [] {},
};

const Settings& settings() { return current_settings; }

}  // namespace xrcm::ofi

extern "C" FI_EXT_INI {
  xrcm::ofi::ReadSettings();
  return &xrcm::ofi::provider;
}
