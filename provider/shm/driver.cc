#include "provider/shm/driver.h"

#include "provider/common/domain_name.h"
#include "provider/common/log.h"
#include "provider/common/process.h"
#include "provider/shm/shm_rail.h"

namespace xrcm::ofi::shm {
namespace {

int single_copy_setting = 1;

}  // namespace

void ReadSettings() {
  fi_param_define(&provider, "shm_single_copy", FI_PARAM_BOOL,
                  "Read large messages from the node's other ranks with process_vm_readv, where "
                  "the kernel allows it (default: yes)");
  fi_param_get(&provider, "shm_single_copy", &single_copy_setting);
}

Failure OpenLocalRail(const RailOptions&, Rails& rails) {
  // Two simulated clusters on one machine have the same node names, but not the same daemons.
  const std::string scope = ChooseDomainName() + "\n" + std::string(ReadVariable("XRCM_SOCKET"));
  Failure failure = ShmRail::Open(
      {rails.fabric.front()->address(), scope, single_copy_setting != 0}, rails.local);
  // The application can cure a shortage, and enable the endpoint again.
  if (!failure || failure.code == EMFILE || failure.code == ENFILE || failure.code == ENOMEM) {
    return failure;
  }
  FI_WARN(&provider, FI_LOG_EP_CTRL, "%s; the node's other ranks are reached through the adapter\n",
          failure.message.c_str());
  return {};
}

}  // namespace xrcm::ofi::shm
