// The one symbol that libxrcm-fi.so exports. libfabric calls it when it loads the provider.

#include "provider/api/provider.h"
#include "provider/rail/xrc_rail.h"
#include "provider/shm/driver.h"

extern "C" FI_EXT_INI {
  using namespace xrcm::ofi;
  fi_provider* const result = InitProvider(
      {.probe = XrcRail::Probe, .open = XrcRail::Open, .open_local = shm::OpenLocalRail});
  shm::ReadSettings();
  return result;
}
