// How much memory this process may pin, in registrations and in the rings of its queues. Any
// thread.

#ifndef BASE_MEMLOCK_H_
#define BASE_MEMLOCK_H_

#include <cstddef>
#include <optional>

namespace xrcm {

// `ulimit -l` in bytes. Nothing if it is unlimited, or if CAP_IPC_LOCK exempts the process.
std::optional<size_t> LockedMemoryLimit();

}  // namespace xrcm

#endif  // BASE_MEMLOCK_H_
