// Which memory Linux agrees to pin for an adapter. Releases differ, and this refuses what any since
// 6.1 refuses. Any thread may call it.

#ifndef SIM_SOFTHCA_LIB_PINNABLE_H_
#define SIM_SOFTHCA_LIB_PINNABLE_H_

#include <cstdint>

namespace softhca {

enum class Pinnable : uint8_t {
  kRefused,  // ibv_reg_mr gives EFAULT.
  kPrivate,  // At least some of its pages are this process's own.
  kShared,   // All of it is in shared mappings.
};

// Faults the pages in, as pinning does. The bounds are those of pages.
Pinnable FaultIn(uintptr_t begin, uintptr_t end, bool device_writes);

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_PINNABLE_H_
