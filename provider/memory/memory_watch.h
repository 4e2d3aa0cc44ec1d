// Tells when the pages behind an address change: munmap, mremap, brk, MADV_DONTNEED, or a mapping
// laid over them. It learns that from the kernel, through userfaultfd, so it patches no function
// and misses no direct system call. A process has one, with a thread that sleeps until the kernel
// reports a change. Any thread may call it.

#ifndef PROVIDER_MEMORY_MEMORY_WATCH_H_
#define PROVIDER_MEMORY_MEMORY_WATCH_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/fd.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

class MemoryWatch {
 public:
  // A reader's place in the series of changes.
  struct Cursor {
    uint64_t activity = 0;
    uint64_t changes = 0;
  };

  // Null if the kernel or a container's rules do not allow it. Also null while the process is out
  // of descriptors or threads, but then a later call tries again.
  static MemoryWatch* Get();

  // False for memory that can change unseen: all but private anonymous pages. Pin them first.
  bool Watch(PageRange range) const;
  // Counts as a change, since other caches may have relied on watching some of these pages.
  void Unwatch(PageRange range);

  // False while another thread is in a call that has changed a mapping and not yet reported it.
  bool IsUpToDate() const;
  // The next range that changed. With none, it takes no lock and makes no system call.
  std::optional<PageRange> NextChange(Cursor& cursor);

 private:
  // Returns 0 or an errno.
  int Start();
  void ReadEvents();
  bool IsPrivate(PageRange range) const;
  void RecordChange(PageRange range) { recent_[changes_++ % recent_.size()] = range; }

  std::mutex start_mutex_;
  bool started_ = false;
  bool forbidden_ = false;
  Fd events_;
  Fd pagemap_;

  // A thread that unmaps watched pages waits in the kernel until ReadEvents has taken its event,
  // and may hold malloc's locks meanwhile. So nothing may allocate under this mutex.
  std::mutex mutex_;
  std::atomic<uint64_t> activity_ = 0;  // Rises before that thread resumes.
  uint64_t changes_ = 0;
  std::array<PageRange, 1024> recent_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_MEMORY_WATCH_H_
