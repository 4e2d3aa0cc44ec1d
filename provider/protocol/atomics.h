// The arithmetic of fi_atomic(3), done by the target's CPU. Any thread.
//
// The adapter's own atomics are never used. They are not atomic against the CPU's, they know only
// two operations on 64-bit integers, and once a QP has failed nobody can tell whether one of them
// was applied.

#ifndef PROVIDER_PROTOCOL_ATOMICS_H_
#define PROVIDER_PROTOCOL_ATOMICS_H_

#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>

namespace xrcm::ofi {

// Values of fi_datatype and fi_op. They are kept as numbers, since callers that were built with
// later headers pass values that those enums lack.
struct Atomic {
  uint32_t datatype = 0;
  uint32_t op = 0;

  bool has_operands() const { return op != FI_ATOMIC_READ; }
  bool compares() const { return op >= FI_CSWAP; }
  // The size of one element, or 0 if this operation makes no sense for this datatype.
  size_t ElementSize() const;
};

// Applies a valid atomic to each element in `size` bytes at `target`. The other buffers have the
// same size, and any alignment. `old_values` may be null, and so may an input that is not used.
//
// An element of up to 8 bytes that is aligned to its size changes by the CPU's compare-and-swap. So
// it is atomic against any other thread or process. Any other element changes under a lock that all
// the endpoints of this process share.
void ApplyAtomic(Atomic atomic, char* target, size_t size, const char* operands,
                 const char* compares, char* old_values);

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_ATOMICS_H_
