// An owning descriptor that is closed in the child of a fork. Peers learn of a process's death when
// its sockets close, so a child must not keep them open. One thread at a time for each object.

#ifndef PROVIDER_SHM_UNINHERITED_FD_H_
#define PROVIDER_SHM_UNINHERITED_FD_H_

#include <functional>
#include <memory>

namespace xrcm::ofi::shm {

class UninheritedFd {
 public:
  // `open` gives a descriptor, or -1 with errno set. No fork happens while it runs.
  static UninheritedFd Open(const std::function<int()>& open);

  int get() const { return entry_ ? *entry_ : -1; }
  explicit operator bool() const { return get() >= 0; }

 private:
  // It leaves errno as it was.
  struct Closer {
    void operator()(int* entry) const;
  };

  // The descriptor, in a list of the whole process.
  std::unique_ptr<int, Closer> entry_;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_UNINHERITED_FD_H_
