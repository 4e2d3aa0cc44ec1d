#include "sim/softhca/broker/resources.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <system_error>

namespace softhca {
namespace {

constexpr uint32_t PagesFor(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes; }

constexpr Page kFirstPage = PagesFor(sizeof(FabricRecord));
constexpr Page kEndPage = kArenaBytes / kPageBytes;

}  // namespace

void Require(bool ok, const std::string& what) {
  if (!ok) throw std::system_error(errno, std::generic_category(), "softhca cannot " + what);
}

void InitRobustLock(pthread_mutex_t* lock) {
  pthread_mutexattr_t attr;
  pthread_mutexattr_init(&attr);
  pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(lock, &attr);
  pthread_mutexattr_destroy(&attr);
}

PageAllocator::PageAllocator() : fd_(memfd_create("softhca", MFD_CLOEXEC)), next_(kFirstPage) {
  Require(fd_ && ftruncate(fd(), kArenaBytes) == 0, "create its shared memory");
  base_ = mmap(nullptr, kArenaBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd(), 0);
  Require(base_ != MAP_FAILED, "map 32 GiB of address space (is `ulimit -v` set?)");
  madvise(base_, kArenaBytes, MADV_DONTDUMP);
}

PageAllocator::~PageAllocator() { munmap(base_, kArenaBytes); }

Page PageAllocator::Allocate(size_t bytes) {
  if (bytes > kArenaBytes) return 0;
  const uint32_t count = PagesFor(bytes);
  for (Page page : {next_, kFirstPage}) {
    auto after = used_.lower_bound(page);
    for (; after != used_.end() && after->first - page < count; ++after) {
      page = after->first + after->second;
    }
    if (kEndPage - page < count) {
      wrapped_ = true;
      continue;
    }
    // A late sender may have written here since the pages were freed.
    if (wrapped_) Zero(page, count);
    used_.emplace_hint(after, page, count);
    next_ = page + count;
    return page;
  }
  return 0;
}

void PageAllocator::Free(Page page) {
  if (auto entry = used_.extract(page)) Zero(page, entry.mapped());
}

void PageAllocator::Zero(Page page, uint32_t count) const {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, page * kPageBytes,
            count * kPageBytes);
}

std::optional<uint32_t> NumberPool::Take() {
  if (freed_.empty()) return next_ < end_ ? std::optional(next_++) : std::nullopt;
  const uint32_t number = freed_.top();
  freed_.pop();
  return number;
}

}  // namespace softhca
