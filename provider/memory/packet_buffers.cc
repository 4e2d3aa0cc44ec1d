#include "provider/memory/packet_buffers.h"

namespace xrcm::ofi {

bool PacketSlab::Allocate(MemoryDevice& device, size_t count, size_t buffer_size, Access access) {
  const size_t page = PageRange::PageSize();
  const size_t size = (count * buffer_size + page - 1) & -page;
  memory_.reset(static_cast<char*>(std::aligned_alloc(page, size)));
  if (memory_) region_ = device.RegisterMemory(PageRange::Around(memory_.get(), size), access);
  if (!region_) return false;
  buffer_size_ = buffer_size;
  lkey_ = region_->lkey;
  return true;
}

bool BouncePool::Grow() {
  constexpr size_t kBuffersPerSlab = 32;
  PacketSlab slab;
  if (!slab.Allocate(device_, kBuffersPerSlab, buffer_size_, Access::kLocalRead)) return false;
  idle_.reserve((slabs_.size() + 1) * kBuffersPerSlab);  // So that Give never allocates.
  const PacketSlab& added = slabs_.emplace_back(std::move(slab));
  for (size_t i = 0; i < kBuffersPerSlab; ++i) Give(added[i]);
  return true;
}

}  // namespace xrcm::ofi
