// What fi_mr_reg gives. A region that peers may access is listed in its domain's RegionTable. Any
// other pins nothing and its descriptor is ignored, since the provider registers local buffers by
// itself. Its entry points take the domain's lock.

#ifndef PROVIDER_API_MEMORY_REGION_H_
#define PROVIDER_API_MEMORY_REGION_H_

#include <list>

#include "provider/api/counter.h"
#include "provider/api/domain.h"

namespace xrcm::ofi {

// With these modes the adapter serves reads and writes. Without them, the target's CPU does.
inline constexpr int kDirectMrMode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

// For a domain's table of calls.
extern fi_ops_mr memory_region_calls;
// A domain's fi_control commands for raw keys. A raw key is just the key's 8 bytes.
int ControlRawKeys(int command, void* argument);

class MemoryRegion : public fid_mr {
 public:
  using Fid = fid_mr;

  static int Open(struct fid* domain, const fi_mr_attr* attr, uint64_t flags, fid_mr** out);

 private:
  MemoryRegion(Domain* domain, const fi_mr_attr& attr);

  static int Close(struct fid* handle);
  static int Bind(struct fid* handle, struct fid* other, uint64_t flags);
  static int Control(struct fid* handle, int command, void* argument);

  int Expose();

  const Use<Domain> domain_;
  ExposedRegion exposed_;
  std::list<Use<Counter>> counters_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_MEMORY_REGION_H_
