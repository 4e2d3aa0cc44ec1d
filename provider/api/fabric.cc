#include "provider/api/fabric.h"

#include <cstring>

#include "provider/api/domain.h"
#include "provider/api/event_queue.h"
#include "provider/api/provider.h"
#include "provider/api/wait_set.h"

namespace xrcm::ofi {

int Fabric::Open(fi_fabric_attr* attr, fid_fabric** out, void* context) {
  static fi_ops_fabric operations = {
      .size = sizeof(fi_ops_fabric),
      .domain = Domain::Open,
      .passive_ep = NotOffered,
      .eq_open = EventQueue::Open,
      .wait_open = WaitSet::Open,
      .trywait = TryWait,
#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 17
      .domain2 =
          [](fid_fabric* fabric, fi_info* info, fid_domain** domain, uint64_t flags, void* user) {
            return flags != 0 ? -FI_EBADFLAGS : Domain::Open(fabric, info, domain, user);
          },
#endif
  };
  if (attr->name != nullptr && std::strcmp(attr->name, kProviderName) != 0) return -FI_ENODATA;
  return Guarded([&] {
    auto* fabric = new Fabric();
    fabric->fid = {FI_CLASS_FABRIC, context, &closing_ops<Fabric>};
    fabric->ops = &operations;
    fabric->api_version = attr->api_version;
    *out = fabric;
    return 0;
  });
}

}  // namespace xrcm::ofi
