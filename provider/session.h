// What one libfabric endpoint holds of xrcm and the device: a client of the job's domain, a
// published queue with its receive buffers, and a sending side with its bounce buffers. Having a
// client to itself gives each endpoint its own events and keys. Used under the domain's lock.

#ifndef PROVIDER_SESSION_H_
#define PROVIDER_SESSION_H_

#include <xrcm/xrcm.h>

#include <memory>
#include <vector>

#include "provider/address.h"
#include "provider/failure.h"
#include "provider/wire.h"

namespace xrcm::ofi {

// kPacketSize bytes of registered memory.
struct PacketBuffer {
  char* bytes = nullptr;
  uint32_t key = 0;
};

class Session {
 public:
  static constexpr uint32_t kMaxInline = 192;

  // Whether this process could open one. If not, it logs why.
  static bool Available();

  // On a failure, only destroy it.
  Failure Open();

  const Address& address() const { return address_; }
  xrcm_domain* domain() const { return domain_.get(); }
  xrcm_endpoint* endpoint() const { return endpoint_.get(); }

  // Receive buffers go by the `wr_id` of their completions. Recycled ones are posted in batches.
  const char* received(uint64_t id) const { return receive_slab_.buffer(id).bytes; }
  void Recycle(uint64_t id) {
    recycled_.push_back(id);
    if (recycled_.size() >= refill_batch_) Refill();
  }
  // While nothing arrives, so that a batch seldom fills up with a message waiting behind it.
  void RefillAtLeisure() {
    if (recycled_.size() * 2 >= refill_batch_) Refill();
  }
  // Asks for one XRCM_EVENT_QUEUE_LOW.
  void Arm();

  // Its `bytes` are null if none can be had now.
  PacketBuffer TakeSendBuffer();
  void GiveSendBuffer(PacketBuffer buffer) { idle_send_buffers_.push_back(buffer); }

  // Stops the device's use of all memory, so that the owners of other registrations can go.
  void StopTraffic() { endpoint_.reset(); }

 private:
  template <auto kDestroy>
  struct Destroyer {
    template <typename T>
    void operator()(T* object) const {
      kDestroy(object);
    }
  };
  template <typename T, auto kDestroy>
  using Owned = std::unique_ptr<T, Destroyer<kDestroy>>;

  struct Slab {
    // False, with errno, if it cannot be had.
    bool Allocate(ibv_pd* pd, size_t buffers, int access);
    PacketBuffer buffer(size_t index) const {
      return {memory.get() + index * kPacketSize, mr->lkey};
    }

    Owned<char, std::free> memory;
    Owned<ibv_mr, ibv_dereg_mr> mr;
  };

  Failure Attach();
  Failure CreateObjects();
  Failure Publish();
  void Refill();
  bool AddSendBuffers();

  Address address_;
  uint32_t receive_depth_ = 0;
  size_t refill_batch_ = 0;
  std::vector<uint64_t> recycled_;
  std::vector<PacketBuffer> idle_send_buffers_;
  // Each goes before those above it.
  Owned<xrcm_domain, xrcm_close_domain> domain_;
  Owned<ibv_cq, ibv_destroy_cq> cq_;
  Slab receive_slab_;
  std::vector<Slab> send_slabs_;
  Owned<xrcm_queue, xrcm_destroy_queue> queue_;
  Owned<xrcm_endpoint, xrcm_destroy_endpoint> endpoint_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_SESSION_H_
