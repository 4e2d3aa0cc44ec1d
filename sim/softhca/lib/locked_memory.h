// The process's pinned memory, charged against RLIMIT_MEMLOCK as Linux's ib_umem_get charges it.
// Nothing is really pinned. Any thread may use this.

#ifndef SIM_SOFTHCA_LIB_LOCKED_MEMORY_H_
#define SIM_SOFTHCA_LIB_LOCKED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "sim/softhca/common/layout.h"

namespace softhca {

// Call it when a device is opened. If its fabric has no limit, getrlimit says so from then on, as
// it would on a cluster that has raised the limit. Programs size their use of pinned memory by
// that.
void ReportLimitOf(const Arena& arena);

// The pages that one object has pinned. They are counted in its context's record, so they stop
// counting when the broker destroys that context, as when Linux does.
class PinnedPages {
 public:
  PinnedPages() = default;
  PinnedPages& operator=(PinnedPages&& other) noexcept {
    std::swap(owner_, other.owner_);
    std::swap(pages_, other.pages_);
    return *this;
  }
  ~PinnedPages();

  // Each gives 0, ENOMEM past the limit, or EPERM if the limit is 0. Call one of them once.
  // Every page that the range touches counts, however often it has been pinned before.
  int PinRange(const Arena& arena, ContextRecord& owner, uintptr_t start, size_t length);
  // A queue's ring, and the page of its doorbell record.
  int PinQueue(const Arena& arena, ContextRecord& owner, size_t ring_bytes);

  // For a closing context: the pages count until the last copy of its cmd_fd is closed.
  void LeaveToContext() { pages_ = 0; }

 private:
  ContextRecord* owner_ = nullptr;
  uint64_t pages_ = 0;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_LOCKED_MEMORY_H_
