// Keeps an XRC rail's shared receive queue (SRQ) stocked. It starts with few buffers, and adds more
// under load. A buffer's index is the `wr_id` of its completion. The rail owns this, and uses it
// under the domain's lock.

#ifndef PROVIDER_RAIL_RECEIVE_BUFFERS_H_
#define PROVIDER_RAIL_RECEIVE_BUFFERS_H_

#include <xrcm/xrcm.h>

#include <cstdint>
#include <vector>

#include "provider/memory/packet_buffers.h"

namespace xrcm::ofi {

class ReceiveBuffers {
 public:
  // Posts the first buffers to `queue`, which has room for `most`, and arms it. False, with errno
  // set, if the memory cannot be had. The endpoint's `rails` share the budget. Destroy the queue
  // before this object.
  bool Stock(MemoryDevice& device, xrcm_queue* queue, uint32_t most, size_t rails);
  // For when the queue has run low. Adds buffers, and gives false if the queue or the budget has no
  // room.
  bool Grow();

  const char* bytes(uint64_t index) const { return buffers_[index].bytes; }

  // Buffers are posted again in batches, which costs less than one at a time.
  void Recycle(uint64_t index) {
    recycled_[recycled_count_++] = index;
    if (recycled_count_ >= batch_size_) PostRecycled();
  }
  // For when nothing arrives. Posting half a batch now saves a later packet the wait for a full
  // one.
  void PostRecycledEarly() {
    if (recycled_count_ * 2 >= batch_size_) PostRecycled();
  }

  // Asks for one XRCM_EVENT_QUEUE_LOW.
  void ArmLowEvent();

 private:
  static constexpr uint32_t kMaxBatchSize = 16;

  bool AddSlab(size_t count, PinBudget::Use use);
  void PostRecycled();

  MemoryDevice* device_ = nullptr;
  xrcm_queue* queue_ = nullptr;
  size_t most_ = 0;
  std::vector<PacketSlab> slabs_;
  std::vector<PacketBuffer> buffers_;
  uint32_t batch_size_ = 0;
  uint32_t recycled_count_ = 0;
  uint64_t recycled_[kMaxBatchSize];
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_RECEIVE_BUFFERS_H_
