#include "sim/softhca/lib/pinnable.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "sim/softhca/common/wire.h"

namespace softhca {
namespace {

// Reads a file line by line. <fstream> would bring its locales into every process of a node.
class Lines {
 public:
  explicit Lines(const char* path) : file_(std::fopen(path, "re"), std::fclose) {}
  ~Lines() { std::free(line_); }

  // Null at the end.
  const char* Next() { return file_ && getline(&line_, &size_, file_.get()) > 0 ? line_ : nullptr; }

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  char* line_ = nullptr;
  size_t size_ = 0;
};

// It fails, as pinning does, on holes, missing rights, device memory and pages past a file's end.
bool Populate(uintptr_t begin, uintptr_t end, bool write) {
  return madvise(reinterpret_cast<void*>(begin), end - begin,
                 write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

// For pages that are present. It is far quicker than reading the list of mappings.
bool AllAnonymous(uintptr_t begin, uintptr_t end) {
  constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
  const Fd pagemap(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  uint64_t buffer[512];
  for (uint64_t page = begin / getpagesize(), last = end / getpagesize(); page < last;) {
    const auto entries = std::span(buffer).first(std::min(std::size(buffer), last - page));
    if (pread(pagemap.get(), buffer, entries.size_bytes(), page * sizeof(uint64_t)) <= 0 ||
        std::ranges::any_of(entries, [](uint64_t entry) { return entry & kFileOrShared; })) {
      return false;
    }
    page += entries.size();
  }
  return true;
}

// Whether a file system writes its dirty pages back to a disk. The one behind memfds and System V
// segments is in memory, and is missing from the list of mounts.
bool WritesBack(unsigned major, unsigned minor) {
  const std::string device = " " + std::to_string(major) + ":" + std::to_string(minor) + " ";
  Lines mounts("/proc/self/mountinfo");
  while (const char* line = mounts.Next()) {
    const auto has = [line](const char* text) { return std::strstr(line, text) != nullptr; };
    if (!has(device.c_str())) continue;
    return std::ranges::none_of(
        std::array{" - tmpfs ", " - devtmpfs ", " - ramfs ", " - hugetlbfs "}, has);
  }
  return false;
}

}  // namespace

Pinnable FaultIn(uintptr_t begin, uintptr_t end, bool device_writes) {
  if (Populate(begin, end, /*write=*/true) && AllAnonymous(begin, end)) return Pinnable::kPrivate;

  bool all_shared = true;
  Lines maps("/proc/self/maps");
  for (const char* line; begin < end && (line = maps.Next()) != nullptr;) {
    uintptr_t first, last;
    char rights[5];
    unsigned major, minor;
    std::sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %*x %x:%x", &first, &last, rights, &major,
                &minor);
    if (last <= begin) continue;
    const bool writable = rights[1] == 'w', shared = rights[3] == 's';
    // Linux 6.1 pins for writing whatever the access, and copies a read-only page to do so, which a
    // shared mapping forbids. From 6.5 on, an adapter may not write to pages that are written back.
    if (!writable && (device_writes || shared)) return Pinnable::kRefused;
    if (shared && device_writes && WritesBack(major, minor)) return Pinnable::kRefused;
    if (!Populate(begin, std::min(last, end), writable)) return Pinnable::kRefused;
    all_shared &= shared;
    begin = last;
  }
  if (begin < end) return Pinnable::kRefused;
  return all_shared ? Pinnable::kShared : Pinnable::kPrivate;
}

}  // namespace softhca
