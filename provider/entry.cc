// The one symbol that libxrcm-fi.so exports. libfabric calls it when it loads the provider.

#include "provider/api/provider.h"
#include "provider/rail/xrc_rails.h"
#include "provider/shm/driver.h"

extern "C" FI_EXT_INI {
  using namespace xrcm::ofi;
  fi_provider* const result = InitProvider(
      {.probe = ProbeXrcRails, .open = OpenXrcRails, .open_local = shm::OpenLocalRail});
  shm::ReadSettings();
  return result;
}
