#include "provider/memory_watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "provider/provider.h"
#include "provider/thread.h"

namespace xrcm::ofi {
namespace {

const uintptr_t page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));

}  // namespace

PageRange PageRange::Around(const void* start, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  return {address & -page_size, (address + size + page_size - 1) & -page_size};
}

// It is never destroyed: watched memory may be unmapped until the process's last moment.
MemoryWatch* MemoryWatch::Get() {
  static MemoryWatch* const watch = Start();
  return watch;
}

MemoryWatch* MemoryWatch::Start() {
  // No fault is ever handled, and asking for those of user mode only needs no privilege.
  const int events_fd =
      static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
  uffdio_api api = {
      .api = UFFD_API,
      .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
  const bool usable = events_fd >= 0 && ioctl(events_fd, UFFDIO_API, &api) == 0;
  const int pagemap_fd = usable ? open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC) : -1;
  if (pagemap_fd < 0) {
    FI_WARN(&provider, FI_LOG_MR,
            "cannot use userfaultfd and pagemap (%s), so each large message registers anew\n",
            fi_strerror(errno));
    if (events_fd >= 0) close(events_fd);
    return nullptr;
  }
  auto* watch = new MemoryWatch(events_fd, pagemap_fd);
  StartThread("xrcm-fi-memory", [watch] { watch->Listen(); }).detach();
  return watch;
}

void MemoryWatch::Listen() {
  pollfd readable = {events_fd_, POLLIN};
  while (poll(&readable, 1, -1) < 0 || (readable.revents & POLLNVAL) == 0) {
    const std::lock_guard lock(mutex_);
    ++activity_;
    for (uffd_msg event; read(events_fd_, &event, sizeof(event)) == sizeof(event);) {
      const auto& [from, to, length] = event.arg.remap;
      Record(event.event == UFFD_EVENT_REMAP
                 ? PageRange{from, from + length}
                 : PageRange{event.arg.remove.start, event.arg.remove.end});
    }
  }
}

// Shared and file pages also go by shmdt, truncation or another process's call, with no event.
bool MemoryWatch::IsPrivate(PageRange range) const {
  constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
  std::array<uint64_t, 512> entries;
  for (uintptr_t page = range.begin / page_size; page < range.end / page_size;) {
    const std::span batch(entries.data(), std::min(entries.size(), range.end / page_size - page));
    const auto offset = static_cast<off_t>(page * sizeof(uint64_t));
    if (pread(pagemap_fd_, batch.data(), batch.size_bytes(), offset) != std::ssize(batch) * 8 ||
        std::ranges::any_of(batch, [](uint64_t entry) { return (entry & kFileOrShared) != 0; })) {
      return false;
    }
    page += batch.size();
  }
  return true;
}

bool MemoryWatch::Watch(PageRange range) const {
  // In this mode only write-protected pages fault, and none ever is.
  uffdio_register request = {{range.begin, range.size()}, UFFDIO_REGISTER_MODE_WP};
  return IsPrivate(range) && ioctl(events_fd_, UFFDIO_REGISTER, &request) == 0;
}

void MemoryWatch::Unwatch(PageRange range) {
  const std::lock_guard lock(mutex_);
  ++activity_;
  Record(range);
  uffdio_range request = {range.begin, range.size()};
  ioctl(events_fd_, UFFDIO_UNREGISTER, &request);  // It fails if the pages have gone.
}

// munmap frees the address before it sends its event, so a second thread could map the address and
// send from it first. For just that time the kernel answers EAGAIN, before it checks the arguments.
bool MemoryWatch::Settled() const {
  uffdio_writeprotect nothing = {};
  return ioctl(events_fd_, UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EINVAL;
}

std::optional<PageRange> MemoryWatch::NextChange(Cursor& cursor) {
  if (cursor.activity == activity_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (cursor.changes == changes_) {
    cursor.activity = activity_;
    return std::nullopt;
  }
  if (changes_ - cursor.changes <= recent_.size())
    return recent_[cursor.changes++ % recent_.size()];
  cursor.changes = changes_;
  return PageRange{0, UINTPTR_MAX};
}

}  // namespace xrcm::ofi
