#include "client/lib/worker.h"

#include <poll.h>

#include <future>

#include "base/try.h"

namespace xrcm::client {

Status Worker::Start() {
  XRCM_ASSIGN_OR_RETURN(wake_fd_, wake_.fd());
  return thread_.Start("xrcm-worker", [this] {
    for (bool more = true; more;) {
      try {
        more = Step();
      } catch (const std::bad_alloc&) {
        // Whoever waits for the job has a deadline. That is kinder than aborting the host.
      }
    }
  });
}

void Worker::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    wake_.Set(true);
  }
  thread_.Join();
  jobs_.clear();
}

void Worker::After(Milliseconds pause, Job job) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  jobs_.emplace(Clock::now() + pause, std::move(job));
  wake_.Set(true);
}

void Worker::Drain() {
  auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  Run([reached = std::move(reached)] { reached->set_value(); });
  future.wait();
}

void Worker::Watch(int fd, std::function<bool()> read) {
  Run([this, fd, read = std::move(read)] {
    watched_fd_ = fd;
    read_watched_ = read;
  });
}

bool Worker::Step() {
  Job job;
  int timeout_ms = -1;
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return false;
    wake_.Set(false);
    if (!jobs_.empty()) {
      const auto pause = std::chrono::ceil<Milliseconds>(jobs_.begin()->first - Clock::now());
      timeout_ms = static_cast<int>(std::max<int64_t>(pause.count(), 0));
      if (timeout_ms == 0) job = std::move(jobs_.extract(jobs_.begin()).mapped());
    }
  }
  if (job) job();
  pollfd fds[] = {{wake_fd_, POLLIN, 0}, {watched_fd_, POLLIN, 0}};
  if (poll(fds, 2, timeout_ms) > 0 && fds[1].revents != 0) {
    const bool ended = (fds[1].revents & ~POLLIN) != 0;
    if (!read_watched_() || ended) watched_fd_ = -1;
  }
  return true;
}

}  // namespace xrcm::client
