// Tells when the pages behind an address change: munmap, mremap, brk, MADV_DONTNEED, or a mapping
// laid over them. It learns that from the kernel, through userfaultfd, so it patches no function
// and misses no direct system call. A process has one, with a thread that sleeps until the kernel
// reports a change. Any thread may call it.
//
// It watches whole mappings, until they are unmapped. Watching a part of one would split it in the
// kernel, and the application's mremap of the whole would then fail.

#ifndef PROVIDER_MEMORY_MEMORY_WATCH_H_
#define PROVIDER_MEMORY_MEMORY_WATCH_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/fd.h"
#include "provider/common/list.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

class MemoryWatch {
 public:
  // How far a reader has got through the changes. It holds its copies of the two counters below.
  struct Cursor {
    uint64_t wakeups = 0;
    uint64_t changes = 0;
  };

  // Lets a reader that is not polling learn that there are changes to read.
  class Listener {
   public:
    // Called on the watch's thread. It must not block, allocate or free.
    virtual void OnPagesChanged() = 0;

   protected:
    ~Listener() = default;

   private:
    friend class MemoryWatch;

    Link<Listener> link_;
  };

  // These do not start the watch.
  static void AddListener(Listener& listener);
  static void RemoveListener(Listener& listener);

  // Null if the kernel or a container's rules do not allow it. Also null while the process is out
  // of descriptors or threads, but then a later call tries again.
  static MemoryWatch* Get();

  // Makes sure that changes to these pages are reported. They must be pinned, and so present. False
  // if they could change without a report, as any but private anonymous pages can.
  bool Watch(PageRange range);

  // False while another thread is in a call that has changed a mapping and not yet reported it.
  bool IsUpToDate() const;
  // False if NextChange would give nothing. It takes no lock and makes no system call.
  bool MayHaveChanges(const Cursor& cursor) const { return cursor.wakeups != wakeups_; }
  // The next range whose pages changed.
  std::optional<PageRange> NextChange(Cursor& cursor);

 private:
  // Returns 0 or an errno.
  int Start();
  void ReadEvents();
  bool IsPrivate(PageRange range) const;
  std::optional<PageRange> FindKnownMapping(PageRange range);
  void RecordChange(PageRange range);

  std::mutex start_mutex_;
  bool started_ = false;
  bool forbidden_ = false;
  Fd events_;
  Fd pagemap_;

  // A thread that unmaps watched pages waits in the kernel until ReadEvents has taken its event,
  // and may hold malloc's locks meanwhile. So nothing may allocate under this mutex.
  std::mutex mutex_;
  // Rises before the events are read, and so before the thread that caused them resumes. A reader
  // that sees it unchanged therefore needs no lock to know that it has missed nothing.
  std::atomic<uint64_t> wakeups_ = 0;
  uint64_t changes_ = 0;
  std::array<PageRange, 1024> recent_;  // A ring of the latest changes.
  // A ring of the mappings that were watched last, since /proc/self/maps is slow to read.
  std::array<PageRange, 64> known_mappings_;
  size_t mappings_found_ = 0;
  List<Listener, &Listener::link_> listeners_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_MEMORY_WATCH_H_
