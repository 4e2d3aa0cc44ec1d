// The one symbol that libxrcm-fi.so exports. libfabric calls it when it loads the provider.

#include "provider/api/provider.h"
#include "provider/rail/xrc_rail.h"

extern "C" FI_EXT_INI {
  using xrcm::ofi::XrcRail;
  return xrcm::ofi::InitProvider({.probe = XrcRail::Probe, .open = XrcRail::Open});
}
