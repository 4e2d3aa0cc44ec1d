// A flag that poll(2) can wait for: its descriptor is readable while it is raised. It has no
// descriptor until someone asks for one. Its owner's lock guards it.
#ifndef CLIENT_LIB_HOST_POLL_FLAG_H_
#define CLIENT_LIB_HOST_POLL_FLAG_H_

#include <sys/eventfd.h>

#include <utility>

#include "base/error.h"
#include "base/fd.h"

namespace xrcm::client {

class PollFlag {
 public:
  void Set(bool raised) {
    if (std::exchange(raised_, raised) == raised || !fd_) return;
    eventfd_t count = 1;
    raised ? eventfd_write(fd_.get(), count) : eventfd_read(fd_.get(), &count);
  }

  Result<int> fd() {
    if (!fd_) fd_.Reset(eventfd(raised_ ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (const int code = errno; !fd_) return SystemError(code, "create an eventfd");
    return fd_.get();
  }

 private:
  Fd fd_;
  bool raised_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_POLL_FLAG_H_
