// Copies to and from the registered memory of any process of the fabric, without its help. Any
// thread may call this. Where process_vm_writev cannot reach, as between users or from another PID
// namespace, the broker makes the copy.
//
// Once ibv_dereg_mr has returned, no copy may touch the region, yet it cannot wait for a copier
// that is stopped. So the iovec of each system call lies in the owner's ContextRecord, where the
// owner can empty it.

#ifndef SIM_SOFTHCA_LIB_REMOTE_MEMORY_H_
#define SIM_SOFTHCA_LIB_REMOTE_MEMORY_H_

#include <atomic>
#include <cstdint>
#include <optional>

#include "sim/softhca/common/wire.h"

namespace softhca {

class Context;

// A receive queue and what belongs with it: whose memory a request reaches, and under which PD.
struct Target {
  // The same, for reaching the buffers of its receives.
  Target ForReceives() const { return {device, queue, sink, owner, queue_pd, queue_pd}; }

  const DeviceRecord* device;
  SharedQueue queue;
  Sink sink;
  Page owner;
  uint32_t pd;
  uint32_t queue_pd;  // For the keys of receives. An RC QP and its SRQ may differ.
};

enum class Copied : uint8_t {
  kDone,
  kRefused,  // The key does not allow it, or the queue has been destroyed.
  kGone,     // The owner has died.
  kFailed,   // The host refused, and the user has been told why.
};

class RemoteMemory {
 public:
  explicit RemoteMemory(Context& context);

  // `access` is what the key must allow. It writes to the target unless `read`.
  Copied Copy(const Target& target, const ibv_sge& remote, uint32_t access, char* local, bool read);

  // For the owner, after it has withdrawn a key (or a queue, and then without a key): returns once
  // no copy that began before can touch its memory.
  void Revoke(std::optional<uint32_t> key);

 private:
  Transfer& Begin(ContextRecord& owner);

  Context& context_;
  const bool knows_pids_;
  std::atomic<uint32_t> last_ticket_ = 0;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_REMOTE_MEMORY_H_
