#include "provider/api/memory_region.h"

#include <cstring>
#include <memory>

#include "provider/api/engine.h"
#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

int RegisterVector(fid* domain, const iovec* iov, size_t count, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, fid_mr** out, void* context) {
  const fi_mr_attr attr = {iov, count, access, offset, key, context};
  return MemoryRegion::Open(domain, &attr, flags, out);
}

int RegisterBuffer(fid* domain, const void* buffer, size_t size, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, fid_mr** out, void* context) {
  const iovec iov = {const_cast<void*>(buffer), size};
  return RegisterVector(domain, &iov, 1, access, offset, key, flags, out, context);
}

}  // namespace

fi_ops_mr memory_region_calls = {.size = sizeof(fi_ops_mr),
                                 .reg = RegisterBuffer,
                                 .regv = RegisterVector,
                                 .regattr = MemoryRegion::Open};

int ControlRawKeys(int command, void* argument) {
  if (command == FI_UNMAP_KEY) return 0;
  if (command != FI_MAP_RAW_MR) return -FI_ENOSYS;
  const auto& map = *static_cast<const struct fi_mr_map_raw*>(argument);
  if (map.key_size != sizeof(*map.key)) return -FI_EINVAL;
  std::memcpy(map.key, map.raw_key, sizeof(*map.key));
  return 0;
}

int MemoryRegion::Open(struct fid* domain, const fi_mr_attr* attr, uint64_t flags, fid_mr** out) {
  if ((flags & ~FI_RMA_EVENT) != 0) return -FI_EBADFLAGS;
  if (attr == nullptr || attr->iov_count > 1) return -FI_EINVAL;
  auto* const parent = ObjectOf<Domain>(domain);
  // Before 1.10 the struct ends earlier.
  if (parent->api_version() >= FI_VERSION(1, 10) && attr->iface != FI_HMEM_SYSTEM)
    return -FI_ENOSYS;
  return Guarded([&] {
    std::unique_ptr<MemoryRegion> region(new MemoryRegion(parent, *attr));
    if (region->exposed_.access != 0) {
      if (attr->offset != 0) return -FI_EINVAL;
      if (const int result = region->Expose()) return result;
    }
    *out = region.release();
    return 0;
  });
}

MemoryRegion::MemoryRegion(Domain* domain, const fi_mr_attr& attr)
    : fid_mr(),
      domain_(domain),
      exposed_{.access = attr.access & (FI_REMOTE_READ | FI_REMOTE_WRITE),
               .key = attr.requested_key} {
  static fi_ops operations = {.size = sizeof(fi_ops),
                              .close = Close,
                              .bind = Bind,
                              .control = Control,
                              .ops_open = NotOffered};
  fid = {FI_CLASS_MR, attr.context, &operations};
  mem_desc = this;
  key = attr.requested_key;
  if (attr.iov_count != 0) {
    exposed_.start = reinterpret_cast<uintptr_t>(attr.mr_iov->iov_base);
    exposed_.size = attr.mr_iov->iov_len;
  }
}

// The first endpoint that can pins it now. The others do so when a peer first asks them for it.
int MemoryRegion::Expose() {
  if (exposed_.start + exposed_.size < exposed_.start) return -FI_EINVAL;
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  RegionTable& regions = domain_->regions();
  if (regions.has_provider_keys()) {
    exposed_.key = regions.NewKey().value();
    for (Engine* const engine : domain_->engines()) {
      if (engine->rma_server().PinAndCompleteKey(exposed_)) break;
    }
  }
  key = exposed_.key;
  return regions.Add(exposed_) ? 0 : -FI_ENOKEY;
}

int MemoryRegion::Close(struct fid* handle) {
  MemoryRegion* const self = ObjectOf<MemoryRegion>(handle);
  if (self->exposed_.access != 0) {
    Domain& domain = *self->domain_;
    if (domain.inherited()) return -ECHILD;
    const std::lock_guard lock(domain);
    domain.regions().Remove(self->exposed_);
    for (Engine* const engine : domain.engines()) engine->rma_server().Unpin(self->exposed_.key);
  }
  delete self;
  return 0;
}

int MemoryRegion::Bind(struct fid* handle, struct fid* other, uint64_t flags) {
  MemoryRegion& self = *ObjectOf<MemoryRegion>(handle);
  if (other == nullptr) return -FI_EINVAL;
  // Every endpoint of the domain serves it anyway.
  if (other->fclass == FI_CLASS_EP) return flags == 0 ? 0 : -FI_EBADFLAGS;
  if (other->fclass != FI_CLASS_CNTR) return -FI_EINVAL;
  if (flags != FI_REMOTE_WRITE) return -FI_EBADFLAGS;
  auto* const counter = ObjectOf<Counter>(other);
  if (counter->domain() != self.domain_.get()) return -FI_EDOMAIN;
  if (self.domain_->inherited()) return -ECHILD;
  return Guarded([&] {
    const std::lock_guard lock(*self.domain_);
    const bool is_told =
        !self.domain_->regions().has_provider_keys() || RegionKey::Of(self.exposed_.key).is_counted;
    if (!is_told) {
      FI_WARN(&provider, FI_LOG_MR, "a region's counter needs the capability FI_RMA_EVENT\n");
      return -FI_EOPNOTSUPP;
    }
    self.counters_.emplace_back(counter);
    self.exposed_.count_write = [&self] {
      for (const Use<Counter>& each : self.counters_) each->Count(/*succeeded=*/true);
    };
    return 0;
  });
}

int MemoryRegion::Control(struct fid* handle, int command, void* argument) {
  const MemoryRegion& self = *ObjectOf<MemoryRegion>(handle);
  // A region is enabled from the start.
  if (command == FI_ENABLE) return 0;
  if (command != FI_GET_RAW_MR) return -FI_ENOSYS;
  const auto& raw = *static_cast<const struct fi_mr_raw_attr*>(argument);
  if (std::exchange(*raw.key_size, sizeof(self.key)) < sizeof(self.key)) return -FI_ETOOSMALL;
  std::memcpy(raw.raw_key, &self.key, sizeof(self.key));
  *raw.base_addr = self.domain_->regions().BaseOf(self.exposed_);
  return 0;
}

}  // namespace xrcm::ofi
