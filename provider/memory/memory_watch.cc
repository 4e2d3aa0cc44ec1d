#include "provider/memory/memory_watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "provider/common/log.h"
#include "provider/common/process.h"

namespace xrcm::ofi {

MemoryWatch* MemoryWatch::Get() {
  MemoryWatch& watch = InstanceForProcess<MemoryWatch>();
  const std::lock_guard lock(watch.start_mutex_);
  if (watch.started_) return &watch;
  if (watch.forbidden_) return nullptr;
  const int code = watch.Start();
  if (code == 0) return &watch;
  watch.events_.Reset();
  watch.pagemap_.Reset();
  watch.forbidden_ = code != EMFILE && code != ENFILE && code != ENOMEM && code != EAGAIN;
  FI_WARN_SPARSE(&provider, FI_LOG_MR,
                 "cannot use userfaultfd and pagemap (%s), so each large message registers anew\n",
                 fi_strerror(code));
  return nullptr;
}

int MemoryWatch::Start() {
  // No fault is ever handled, and asking for those of user mode only needs no privilege.
  events_.Reset(
      static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY)));
  uffdio_api api = {
      .api = UFFD_API,
      .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
  if (!events_ || ioctl(events_.get(), UFFDIO_API, &api) != 0) return errno;
  pagemap_.Reset(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  if (!pagemap_) return errno;

  const auto run = [](void* self) -> void* {
    static_cast<MemoryWatch*>(self)->ReadEvents();
    return nullptr;
  };
  pthread_t thread = {};
  if (const int code = StartThread("xrcm-fi-memory", run, this, thread)) return code;
  pthread_detach(thread);  // Watched memory may be unmapped until the process's last moment.
  started_ = true;
  return 0;
}

void MemoryWatch::ReadEvents() {
  pollfd readable = {events_.get(), POLLIN};
  while (poll(&readable, 1, -1) < 0 || (readable.revents & POLLNVAL) == 0) {
    const std::lock_guard lock(mutex_);
    ++activity_;
    for (uffd_msg event; read(events_.get(), &event, sizeof(event)) == sizeof(event);) {
      const auto& [from, to, length] = event.arg.remap;
      RecordChange(event.event == UFFD_EVENT_REMAP
                       ? PageRange{from, from + length}
                       : PageRange{event.arg.remove.start, event.arg.remove.end});
    }
  }
}

// Shared and file pages can go without an event: by shmdt, truncation or another process's call.
bool MemoryWatch::IsPrivate(PageRange range) const {
  constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
  const uintptr_t page_size = PageRange::PageSize();
  std::array<uint64_t, 512> entries;
  for (uintptr_t page = range.begin / page_size; page < range.end / page_size;) {
    const std::span batch(entries.data(), std::min(entries.size(), range.end / page_size - page));
    const auto offset = static_cast<off_t>(page * sizeof(uint64_t));
    if (pread(pagemap_.get(), batch.data(), batch.size_bytes(), offset) != std::ssize(batch) * 8 ||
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
  return IsPrivate(range) && ioctl(events_.get(), UFFDIO_REGISTER, &request) == 0;
}

void MemoryWatch::Unwatch(PageRange range) {
  const std::lock_guard lock(mutex_);
  ++activity_;
  RecordChange(range);
  uffdio_range request = {range.begin, range.size()};
  ioctl(events_.get(), UFFDIO_UNREGISTER, &request);  // It fails if the pages have gone.
}

// munmap frees the address before it sends its event, so a second thread could map the address and
// send from it first. For just that time the kernel answers EAGAIN, before it checks the arguments.
bool MemoryWatch::IsUpToDate() const {
  uffdio_writeprotect nothing = {};
  return ioctl(events_.get(), UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EINVAL;
}

std::optional<PageRange> MemoryWatch::NextChange(Cursor& cursor) {
  if (cursor.activity == activity_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (cursor.changes == changes_) {
    cursor.activity = activity_;
    return std::nullopt;
  }
  if (changes_ - cursor.changes <= recent_.size()) {
    return recent_[cursor.changes++ % recent_.size()];
  }
  cursor.changes = changes_;
  return PageRange{0, UINTPTR_MAX};  // The reader fell behind, so anything may have changed.
}

}  // namespace xrcm::ofi
