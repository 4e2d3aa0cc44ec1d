// A one-sided operation as the application asked for it, whichever call it used: a read, a write or
// an atomic. A plain value, which borrows the caller's buffers.

#ifndef PROVIDER_PROTOCOL_RMA_OPERATION_H_
#define PROVIDER_PROTOCOL_RMA_OPERATION_H_

#include <rdma/fabric.h>

#include <vector>

#include "provider/common/io_vector.h"
#include "provider/protocol/atomics.h"
#include "provider/protocol/operation.h"

namespace xrcm::ofi {

struct RmaOperation {
  // FI_RMA or FI_ATOMIC; FI_READ if it has a result, or else FI_WRITE; and the call's own.
  uint64_t flags = 0;
  fi_addr_t peer = 0;
  void* context = nullptr;
  uint64_t data = 0;
  // The target's bytes.
  uint64_t key = 0;
  uint64_t address = 0;
  size_t size = 0;

  // Each of these has `size` bytes, or none if the operation does not use it.
  IoVector source;  // What is written, or an atomic's operands.
  IoVector compare;
  IoVector result;
  Atomic atomic;

  bool has(uint64_t any_of) const { return (flags & any_of) != 0; }

  // Points `source` and `compare` to copies in `storage`, as FI_INJECT demands.
  void CopyInputsTo(std::vector<char>& storage) {
    storage.resize(source.size() + compare.size());
    source.CopyTo(storage.data());
    compare.CopyTo(storage.data() + source.size());
    compare.Assign(storage.data() + source.size(), compare.size());
    source.Assign(storage.data(), source.size());
  }
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RMA_OPERATION_H_
