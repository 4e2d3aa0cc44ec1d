// A send or a receive as the application asked for it, whichever call it used. It borrows the
// caller's I/O vector.

#ifndef PROVIDER_PROTOCOL_OPERATION_H_
#define PROVIDER_PROTOCOL_OPERATION_H_

#include <rdma/fabric.h>

#include <span>

namespace xrcm::ofi {

// In Operation::flags, from libfabric's range for providers: no entry, however the queue is bound.
inline constexpr uint64_t kSilent = uint64_t{1} << 60;

struct Operation {
  uint64_t flags;  // FI_MSG or FI_TAGGED, and the call's own.
  std::span<const iovec> segments;
  fi_addr_t peer;
  void* context;
  uint64_t tag;
  uint64_t ignore;
  uint64_t data;

  bool has(uint64_t any_of) const { return (flags & any_of) != 0; }
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_OPERATION_H_
