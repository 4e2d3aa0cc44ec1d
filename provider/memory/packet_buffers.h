// The registered buffers that packets are received into and sent from. A rail owns them, and uses
// them under the domain's lock.

#ifndef PROVIDER_MEMORY_PACKET_BUFFERS_H_
#define PROVIDER_MEMORY_PACKET_BUFFERS_H_

#include <chrono>
#include <cstdlib>
#include <memory>
#include <vector>

#include "provider/memory/pin_budget.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

// Buffers of one size, in one allocation and one region.
class PacketSlab {
 public:
  // False, with errno set, if the memory cannot be had, is over the budget or cannot be registered.
  bool Allocate(MemoryDevice& device, size_t count, size_t buffer_size, Access access,
                PinBudget::Use use);

  PacketBuffer operator[](size_t index) const {
    return {memory_.get() + index * buffer_size_, lkey_};
  }

 private:
  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };

  PinBudget::Claim claim_;
  std::unique_ptr<char, Free> memory_;
  Region region_;  // After the other two, so that it is deregistered first.
  size_t buffer_size_ = 0;
  uint32_t lkey_ = 0;
};

// Bounce buffers: a packet that is too long to be sent inline is copied into one. Only requests in
// flight hold them. The pool grows with those, as far as the budget allows, and shrinks when idle.
class BouncePool {
 public:
  BouncePool(MemoryDevice& device, size_t buffer_size, size_t buffers_per_slab)
      : device_(device), buffer_size_(buffer_size), buffers_per_slab_(buffers_per_slab) {}

  // Adds a slab. False, with errno set, if it cannot.
  bool Grow();

  // Its `bytes` are null if none can be had now.
  PacketBuffer Take() {
    if (idle_.empty() && !Grow()) return {};
    taken_lately_ = true;
    const PacketBuffer buffer = idle_.back();
    idle_.pop_back();
    return buffer;
  }
  void Give(PacketBuffer buffer) { idle_.push_back(buffer); }

  bool has_grown() const { return slabs_.size() > 1; }
  // Call it now and then. Once no buffer has been in use for a while, it frees all slabs but one.
  void ShrinkIfIdle(std::chrono::steady_clock::time_point now);

 private:
  void GiveAll(const PacketSlab& slab);

  MemoryDevice& device_;
  const size_t buffer_size_;
  const size_t buffers_per_slab_;
  std::vector<PacketSlab> slabs_;
  std::vector<PacketBuffer> idle_;
  bool taken_lately_ = false;  // Since the last call of ShrinkIfIdle.
  std::chrono::steady_clock::time_point idle_since_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_PACKET_BUFFERS_H_
