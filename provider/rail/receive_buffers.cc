#include "provider/rail/receive_buffers.h"

#include <algorithm>

#include "provider/common/log.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {
namespace {

// 1 MiB, which keeps a new endpoint under 2 MiB in all.
constexpr size_t kFirstBuffers = 64;
constexpr size_t kFewestBuffers = 16;

}  // namespace

// A process with many endpoints or rails and a low limit gives the later ones fewer buffers.
bool ReceiveBuffers::Stock(MemoryDevice& device, xrcm_queue* queue, uint32_t most, size_t rails) {
  device_ = &device;
  queue_ = queue;
  most_ = most;
  const size_t affordable = PinBudget::Get().spare() / 4 / rails / kMaxPacketSize;
  const size_t fewest = rails > 2 ? kFewestBuffers / 2 : kFewestBuffers;
  const size_t count = std::min(std::clamp(affordable, fewest, kFirstBuffers), most_);
  if (!AddSlab(count, PinBudget::Use::kEndpoint)) return false;
  ArmLowEvent();
  return true;
}

bool ReceiveBuffers::Grow() {
  const size_t count = std::min(buffers_.size(), most_ - buffers_.size());
  return count != 0 && AddSlab(count, PinBudget::Use::kMoreReceiveBuffers);
}

bool ReceiveBuffers::AddSlab(size_t count, PinBudget::Use use) {
  PacketSlab slab;
  if (!slab.Allocate(*device_, count, kMaxPacketSize, Access::kLocalWrite, use)) return false;
  buffers_.reserve(buffers_.size() + count);
  const PacketSlab& added = slabs_.emplace_back(std::move(slab));
  batch_size_ = std::clamp<uint32_t>((buffers_.size() + count) / 8, 1, kMaxBatchSize);
  for (size_t i = 0; i < count; ++i) {
    buffers_.push_back(added[i]);
    Recycle(buffers_.size() - 1);
  }
  if (recycled_count_ != 0) PostRecycled();
  return true;
}

void ReceiveBuffers::PostRecycled() {
  ibv_sge parts[kMaxBatchSize];
  ibv_recv_wr requests[kMaxBatchSize];
  for (size_t i = 0; i < recycled_count_; ++i) {
    const PacketBuffer buffer = buffers_[recycled_[i]];
    parts[i] = {reinterpret_cast<uintptr_t>(buffer.bytes), kMaxPacketSize, buffer.lkey};
    requests[i] = {recycled_[i], &requests[i + 1], &parts[i], 1};
  }
  requests[recycled_count_ - 1].next = nullptr;
  recycled_count_ = 0;
  // There is always room, so only a broken SRQ refuses, and that has an event of its own.
  if (xrcm_post_receive(queue_, requests, nullptr) != 0) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "%s\n", xrcm_last_error());
  }
}

// The event comes when a quarter of the buffers are used, since it takes a while to reach a thread
// that sleeps. A large queue has that much time left at half, which one sender's burst does not
// reach.
void ReceiveBuffers::ArmLowEvent() {
  constexpr size_t kEnoughLeft = 128;
  const size_t count = buffers_.size();
  const size_t left = std::clamp(kEnoughLeft, count / 4 * 2, count / 4 * 3);
  if (xrcm_arm_queue(queue_, static_cast<uint32_t>(left)) != 0) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "%s\n", xrcm_last_error());
  }
}

}  // namespace xrcm::ofi
