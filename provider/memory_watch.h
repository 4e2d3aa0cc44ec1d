// Tells when the pages behind an address change: munmap, mremap, brk, MADV_DONTNEED, or a mapping
// laid over them. It learns that from the kernel, through userfaultfd, so it patches no function
// and misses no direct system call. There is one for the process, for any thread.

#ifndef PROVIDER_MEMORY_WATCH_H_
#define PROVIDER_MEMORY_WATCH_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

namespace xrcm::ofi {

// Whole pages, from `begin` up to `end`.
struct PageRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  static PageRange Around(const void* start, size_t size);
  size_t size() const { return end - begin; }
  bool Covers(PageRange other) const { return begin <= other.begin && other.end <= end; }
  bool Overlaps(PageRange other) const { return begin < other.end && other.begin < end; }
};

class MemoryWatch {
 public:
  // A reader's place in the series of changes.
  struct Cursor {
    uint64_t activity = 0;
    uint64_t changes = 0;
  };

  // Null if the kernel, or a container's rules, do not allow it.
  static MemoryWatch* Get();

  // False for memory that can change unseen: all but private anonymous pages. Pin them first.
  bool Watch(PageRange range) const;
  // Counts as a change, since others may have relied on watching some of these pages.
  void Unwatch(PageRange range);

  // False while another thread is in a call that has changed a mapping and not yet reported it.
  bool Settled() const;
  // The next range that changed. With none, it takes no lock and makes no system call.
  std::optional<PageRange> NextChange(Cursor& cursor);

 private:
  MemoryWatch(int events_fd, int pagemap_fd) : events_fd_(events_fd), pagemap_fd_(pagemap_fd) {}

  static MemoryWatch* Start();
  void Listen();
  bool IsPrivate(PageRange range) const;
  void Record(PageRange range) { recent_[changes_++ % recent_.size()] = range; }

  const int events_fd_;
  const int pagemap_fd_;
  // The thread that unmaps waits for Listen, and may hold malloc's locks: never allocate under
  // this.
  std::mutex mutex_;
  std::atomic<uint64_t> activity_ = 0;  // Rises before that thread is let go.
  uint64_t changes_ = 0;
  std::array<PageRange, 1024> recent_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_WATCH_H_
