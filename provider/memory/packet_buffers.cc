#include "provider/memory/packet_buffers.h"

#include <cerrno>

namespace xrcm::ofi {
namespace {

// Long enough that registering the slabs again costs a negligible part of the time.
constexpr std::chrono::milliseconds kIdleTimeBeforeShrinking(500);

}  // namespace

bool PacketSlab::Allocate(MemoryDevice& device, size_t count, size_t buffer_size, Access access,
                          PinBudget::Use use) {
  const size_t page = PageRange::PageSize();
  const size_t size = (count * buffer_size + page - 1) & -page;
  PinBudget& budget = PinBudget::Get();
  claim_ = budget.TryClaim(use, size);
  if (!claim_) {
    errno = ENOMEM;
    return false;
  }
  memory_.reset(static_cast<char*>(std::aligned_alloc(page, size)));
  if (!memory_) return false;
  region_ = budget.RegisterClaimed(device, PageRange::Around(memory_.get(), size), access);
  if (!region_) return false;
  buffer_size_ = buffer_size;
  lkey_ = region_->lkeys.On(device.rail_id()).value_or(0);
  return true;
}

bool BouncePool::Grow() {
  using enum PinBudget::Use;
  PacketSlab slab;
  if (!slab.Allocate(device_, buffers_per_slab_, buffer_size_, Access::kLocalWrite,
                     slabs_.empty() ? kEndpoint : kMoreBounceBuffers)) {
    return false;
  }
  idle_.reserve((slabs_.size() + 1) * buffers_per_slab_);  // So that Give never allocates.
  GiveAll(slabs_.emplace_back(std::move(slab)));
  return true;
}

void BouncePool::GiveAll(const PacketSlab& slab) {
  for (size_t i = 0; i < buffers_per_slab_; ++i) Give(slab[i]);
}

void BouncePool::ShrinkIfIdle(std::chrono::steady_clock::time_point now) {
  if (std::exchange(taken_lately_, false) || idle_.size() < slabs_.size() * buffers_per_slab_) {
    idle_since_ = now;
  } else if (has_grown() && now - idle_since_ >= kIdleTimeBeforeShrinking) {
    slabs_.resize(1);
    idle_.clear();
    GiveAll(slabs_.front());
  }
}

}  // namespace xrcm::ofi
