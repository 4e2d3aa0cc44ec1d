#include "provider/attendant.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "provider/thread.h"

namespace xrcm::ofi {

Attendant::Attendant(Domain& domain, int event_fd, std::function<Next()> step)
    : domain_(domain), event_fd_(event_fd), step_(std::move(step)) {
  wake_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake_fd_ < 0) throw std::system_error(errno, std::generic_category());
  try {
    thread_ = StartThread("xrcm-fi", [this] { Run(); });
  } catch (...) {
    close(wake_fd_);
    throw;
  }
}

Attendant::~Attendant() {
  stopping_ = true;
  Wake();
  thread_.join();
  close(wake_fd_);
}

void Attendant::Wake() const { eventfd_write(wake_fd_, 1); }

void Attendant::Run() {
  constexpr int kSoonMs = 1;
  for (Next next = Next::kOnEvent; next != Next::kNever && !stopping_;) {
    if (next == Next::kAtOnce) {
      domain_.GiveWay();
    } else {
      pollfd sources[] = {{wake_fd_, POLLIN}, {event_fd_, POLLIN}};
      poll(sources, std::size(sources), next == Next::kSoon ? kSoonMs : -1);
      if (eventfd_t count = 0; eventfd_read(wake_fd_, &count) == 0) {
        // The application has only just left the provider, and will most likely do the work itself.
        next = Next::kSoon;
        continue;
      }
    }
    const std::lock_guard lock(domain_);
    next = step_();
    asleep_ = next == Next::kOnEvent;
  }
}

}  // namespace xrcm::ofi
