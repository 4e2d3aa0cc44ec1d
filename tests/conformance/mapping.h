// Whole pages of memory for a test to register, protect or unmap. One thread at a time.

#ifndef TESTS_CONFORMANCE_MAPPING_H_
#define TESTS_CONFORMANCE_MAPPING_H_

#include <sys/mman.h>

#include <cstddef>

#include "tests/conformance/rig.h"

namespace conformance {

inline constexpr size_t kPage = 4096;

class Mapping {
 public:
  explicit Mapping(size_t pages, int rights = PROT_READ | PROT_WRITE,
                   int flags = MAP_PRIVATE | MAP_ANONYMOUS, int fd = -1)
      : bytes_(pages * kPage), start_(mmap(nullptr, bytes_, rights, flags, fd, 0)) {
    Require(start_ != MAP_FAILED, "mmap");
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  char* at(size_t page) const { return static_cast<char*>(start_) + page * kPage; }

 private:
  const size_t bytes_;
  void* const start_;
};

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_MAPPING_H_
