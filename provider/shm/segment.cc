#include "provider/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

namespace xrcm::ofi::shm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

template <typename T>
Mapping<T> Map(int flags, int fd) {
  void* const start = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, flags, fd, 0);
  if (start == MAP_FAILED) return nullptr;
  Mapping<T> mapping(static_cast<T*>(start));
  if (madvise(start, sizeof(T), MADV_DONTFORK) != 0) return nullptr;
  // A core dump, or a huge page, would allocate the parts that are not in use.
  madvise(start, sizeof(T), MADV_DONTDUMP);
  madvise(start, sizeof(T), MADV_NOHUGEPAGE);
  return mapping;
}

}  // namespace

template <typename T>
void Unmapper<T>::operator()(T* start) const {
  munmap(start, sizeof(T));
}
template struct Unmapper<Segment>;
template struct Unmapper<uint64_t>;

UninheritedFd CreateSegmentFile() {
  // Past `ulimit -f`, ftruncate would end the process with SIGXFSZ.
  if (rlimit limit; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof(Segment)) {
    errno = EFBIG;
    return {};
  }
  UninheritedFd file =
      UninheritedFd::Open([] { return memfd_create("xrcm-shm", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!file || fchmod(file.get(), 0) != 0 || ftruncate(file.get(), sizeof(Segment)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    return {};
  }
  return file;
}

Mapping<Segment> MapSegment(int fd) {
  struct stat status;
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(fd, &status) != 0 ||
      status.st_size != sizeof(Segment)) {
    errno = EPROTO;
    return nullptr;
  }
  return Map<Segment>(MAP_SHARED, fd);
}

Mapping<uint64_t> MapPrivateWord() { return Map<uint64_t>(MAP_PRIVATE | MAP_ANONYMOUS, -1); }

}  // namespace xrcm::ofi::shm
