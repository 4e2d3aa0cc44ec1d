#include "provider/memory/memory_watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <span>

#include "provider/common/log.h"
#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

// The file lists the mappings in the order of their addresses.
std::optional<PageRange> ReadMappingsAround(PageRange range) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                   std::fclose);
  PageRange line;
  while (maps &&
         std::fscanf(maps.get(), "%" SCNxPTR "-%" SCNxPTR "%*[^\n]", &line.begin, &line.end) == 2) {
    if (line.Overlaps(range)) range.begin = std::min(range.begin, line.begin);
    if (line.end >= range.end) return PageRange{range.begin, line.end};
  }
  return std::nullopt;
}

}  // namespace

void MemoryWatch::AddListener(Listener& listener) {
  MemoryWatch& watch = InstanceForProcess<MemoryWatch>();
  const std::lock_guard lock(watch.mutex_);
  watch.listeners_.PushBack(&listener);
}

void MemoryWatch::RemoveListener(Listener& listener) {
  MemoryWatch& watch = InstanceForProcess<MemoryWatch>();
  const std::lock_guard lock(watch.mutex_);
  watch.listeners_.Remove(&listener);
}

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
  // UFFD_USER_MODE_ONLY lets an ordinary user open it. That loses nothing, since the watch wants
  // only the events, and handles no page fault.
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
    ++wakeups_;
    for (uffd_msg event; read(events_.get(), &event, sizeof(event)) == sizeof(event);) {
      const auto& [from, to, length] = event.arg.remap;
      RecordChange(event.event == UFFD_EVENT_REMAP
                       ? PageRange{from, from + length}
                       : PageRange{event.arg.remove.start, event.arg.remove.end});
    }
    for (Listener* each = listeners_.front(); each != nullptr; each = each->link_.next) {
      each->OnPagesChanged();
    }
  }
}

void MemoryWatch::RecordChange(PageRange range) {
  recent_[changes_++ % recent_.size()] = range;
  for (PageRange& mapping : known_mappings_) {
    if (mapping.Overlaps(range)) mapping = {};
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

std::optional<PageRange> MemoryWatch::FindKnownMapping(PageRange range) {
  const std::lock_guard lock(mutex_);
  for (const PageRange& mapping : known_mappings_) {
    if (mapping.Covers(range)) return mapping;
  }
  return std::nullopt;
}

// A known mapping is registered again, which is quick. So the pages are watched even if another
// thread changed the mapping while its bounds were being read.
bool MemoryWatch::Watch(PageRange range) {
  if (!IsPrivate(range)) return false;
  const std::optional<PageRange> known = FindKnownMapping(range);
  const std::optional<PageRange> whole = known ? known : ReadMappingsAround(range);
  if (!whole) return false;
  // This mode traps writes only to pages that were write-protected through it, and none ever is.
  uffdio_register request = {{whole->begin, whole->size()}, UFFDIO_REGISTER_MODE_WP};
  if (ioctl(events_.get(), UFFDIO_REGISTER, &request) != 0) return false;
  if (!known) {
    const std::lock_guard lock(mutex_);
    known_mappings_[mappings_found_++ % known_mappings_.size()] = *whole;
  }
  return true;
}

// munmap frees the address before it sends its event, so a second thread could map the same address
// and send from it before the event is read. In that gap, and only then, the kernel answers this
// ioctl with EAGAIN. Otherwise it goes on to refuse the empty range with EINVAL.
bool MemoryWatch::IsUpToDate() const {
  uffdio_writeprotect nothing = {};
  return ioctl(events_.get(), UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EINVAL;
}

std::optional<PageRange> MemoryWatch::NextChange(Cursor& cursor) {
  const std::lock_guard lock(mutex_);
  if (cursor.changes == changes_) {
    cursor.wakeups = wakeups_;
    return std::nullopt;
  }
  if (changes_ - cursor.changes <= recent_.size()) {
    return recent_[cursor.changes++ % recent_.size()];
  }
  cursor.changes = changes_;
  return PageRange{0, UINTPTR_MAX};  // The reader fell behind, so anything may have changed.
}

}  // namespace xrcm::ofi
