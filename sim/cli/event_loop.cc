#include "sim/cli/event_loop.h"

#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

namespace sim {

EventLoop::EventLoop() : epoll_(Check(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {
  const sigset_t signals = BlockSignals({SIGCHLD});
  child_signals_ = Fd(Check(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC), "signalfd"));
  reaper_ = Watch(child_signals_.get(), EPOLLIN, [this] { Reap(); });
}

EventLoop::Subscription EventLoop::Watch(int fd, uint32_t events, std::function<void()> ready) {
  const uint64_t id = next_id_++;
  epoll_event event = {.events = events, .data = {.u64 = id}};
  Check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
  watchers_[id] = std::move(ready);
  return Subscription(this, [this, fd, id](void*) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
    watchers_.erase(id);
  });
}

EventLoop::Subscription EventLoop::After(std::chrono::milliseconds delay,
                                         std::function<void()> due) {
  struct Timer {
    Fd fd;
    Subscription watch;
  };
  auto timer = std::make_shared<Timer>();
  timer->fd = Fd(Check(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create"));
  // The extra nanosecond keeps a delay of zero from disarming the timer.
  const itimerspec when = {
      .it_value = {.tv_sec = delay.count() / 1000, .tv_nsec = delay.count() % 1000 * 1000000 + 1}};
  Check(timerfd_settime(timer->fd.get(), 0, &when, nullptr), "timerfd_settime");
  timer->watch = Watch(timer->fd.get(), EPOLLIN | EPOLLONESHOT, std::move(due));
  return timer;
}

void EventLoop::OnExit(pid_t child, std::function<void(int)> exited) {
  children_[child] = std::move(exited);
}

void EventLoop::RunUntil(const std::function<bool()>& done) {
  while (!done()) {
    epoll_event events[64];
    const int count =
        Check(TEMP_FAILURE_RETRY(epoll_wait(epoll_.get(), events, 64, -1)), "epoll_wait");
    for (int i = 0; i < count; ++i) {
      const auto watcher = watchers_.find(uint64_t{events[i].data.u64});
      if (watcher == watchers_.end()) continue;
      // A copy, since the callback may end its own subscription.
      const std::function<void()> ready = watcher->second;
      ready();
    }
  }
}

void EventLoop::Reap() {
  signalfd_siginfo info;
  while (read(child_signals_.get(), &info, sizeof(info)) > 0) {
  }
  int status = 0;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (auto child = children_.extract(pid)) child.mapped()(status);
  }
}

}  // namespace sim
