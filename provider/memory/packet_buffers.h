// The registered buffers that packets are received into and sent from. A rail owns them, and uses
// them under the domain's lock.

#ifndef PROVIDER_MEMORY_PACKET_BUFFERS_H_
#define PROVIDER_MEMORY_PACKET_BUFFERS_H_

#include <cstdlib>
#include <memory>
#include <vector>

#include "provider/memory/region.h"

namespace xrcm::ofi {

// Buffers of one size, in one allocation and one region.
class PacketSlab {
 public:
  // False, with errno set, if the memory cannot be had or registered.
  bool Allocate(MemoryDevice& device, size_t count, size_t buffer_size, Access access);

  PacketBuffer operator[](size_t index) const {
    return {memory_.get() + index * buffer_size_, lkey_};
  }

 private:
  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };

  std::unique_ptr<char, Free> memory_;
  Region region_;  // After the memory, so that it is deregistered first.
  size_t buffer_size_ = 0;
  uint32_t lkey_ = 0;
};

// Bounce buffers: a packet that is too long to be sent inline is copied into one. Only requests in
// flight hold them, so the rail's limit on those also limits the pool.
class BouncePool {
 public:
  BouncePool(MemoryDevice& device, size_t buffer_size)
      : device_(device), buffer_size_(buffer_size) {}

  // Adds a slab. False, with errno set, if it cannot.
  bool Grow();

  // Its `bytes` are null if none can be had now.
  PacketBuffer Take() {
    if (idle_.empty() && !Grow()) return {};
    const PacketBuffer buffer = idle_.back();
    idle_.pop_back();
    return buffer;
  }
  void Give(PacketBuffer buffer) { idle_.push_back(buffer); }

 private:
  MemoryDevice& device_;
  const size_t buffer_size_;
  std::vector<PacketSlab> slabs_;
  std::vector<PacketBuffer> idle_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_PACKET_BUFFERS_H_
