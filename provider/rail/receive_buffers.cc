#include "provider/rail/receive_buffers.h"

#include <algorithm>

#include "provider/common/log.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

bool ReceiveBuffers::Stock(MemoryDevice& device, xrcm_queue* queue, uint32_t count) {
  if (!slab_.Allocate(device, count, kMaxPacketSize, Access::kLocalWrite)) return false;
  queue_ = queue;
  count_ = count;
  batch_size_ = std::clamp(count / 8, 1U, kMaxBatchSize);
  for (uint64_t index = 0; index < count; ++index) Recycle(index);
  if (recycled_count_ != 0) PostRecycled();
  ArmLowEvent();
  return true;
}

void ReceiveBuffers::PostRecycled() {
  ibv_sge parts[kMaxBatchSize];
  ibv_recv_wr requests[kMaxBatchSize];
  for (size_t i = 0; i < recycled_count_; ++i) {
    const PacketBuffer buffer = slab_[recycled_[i]];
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
// that sleeps.
void ReceiveBuffers::ArmLowEvent() {
  if (xrcm_arm_queue(queue_, count_ / 4 * 3) != 0) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "%s\n", xrcm_last_error());
  }
}

}  // namespace xrcm::ofi
