#include "client/lib/host/event_loop.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <span>
#include <thread>

#include "base/error.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kPauseWithoutMemory{10};

}  // namespace

EventLoop::Source::Source(EventLoop& loop, std::function<void()> callback)
    : loop_(loop), callback_(std::move(callback)) {
  const std::lock_guard lock(loop_.mutex_);
  loop_.sources_.push_back(this);
}

void EventLoop::Source::SetDeadline(Deadline deadline) {
  const std::lock_guard lock(loop_.mutex_);
  deadline_ = deadline;
  loop_.UpdateTimer();
}

Status EventLoop::Source::Watch(int fd, uint32_t events) {
  const std::lock_guard lock(loop_.mutex_);
  if (closed_) return {};
  epoll_event event{events, {.ptr = this}};
  if (epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    const int code = errno;
    return SystemError(code, "watch a descriptor");
  }
  fd_ = fd;
  return {};
}

void EventLoop::Source::ChangeEvents(uint32_t events) {
  const std::lock_guard lock(loop_.mutex_);
  epoll_event event{events, {.ptr = this}};
  if (fd_ >= 0) epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

void EventLoop::Source::Unwatch() {
  const std::lock_guard lock(loop_.mutex_);
  if (fd_ >= 0) epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, std::exchange(fd_, -1), nullptr);
}

void EventLoop::Source::Close() {
  {
    std::unique_lock lock(loop_.mutex_);
    closed_ = true;
    std::erase(loop_.sources_, this);
    loop_.call_ended_.wait(lock, [this] { return loop_.calling_ != this; });
    loop_.UpdateTimer();
  }
  Unwatch();
}

EventLoop::~EventLoop() {
  if (!thread_.started()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    SetTimer(Clock::now());
  }
  thread_.Join();
}

Status EventLoop::Start() {
  epoll_.Reset(epoll_create1(EPOLL_CLOEXEC));
  if (epoll_) timer_.Reset(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  epoll_event event{EPOLLIN, {.ptr = nullptr}};
  if (!timer_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, timer_.get(), &event) != 0) {
    const int code = errno;
    return SystemError(code, "create the library's event loop");
  }
  return thread_.Start("xrcm-events", [this] { Run(); });
}

void EventLoop::Run() {
  for (;;) {
    epoll_event ready[16];
    const int count = epoll_wait(epoll_.get(), ready, std::size(ready), -1);
    std::unique_lock lock(mutex_);
    for (const epoll_event& event : std::span(ready, std::max(count, 0))) {
      // A source may have been closed since the kernel reported it.
      const auto found = std::ranges::find(sources_, static_cast<Source*>(event.data.ptr));
      if (found != sources_.end()) Call(**found, lock);
    }
    if (Source* due = TakeDueSource()) Call(*due, lock);
    if (stopping_) return;
    UpdateTimer();
  }
}

EventLoop::Source* EventLoop::TakeDueSource() {
  const auto first = std::ranges::min_element(sources_, {}, &Source::deadline_);
  if (first == sources_.end() || (*first)->deadline_ > Clock::now()) return nullptr;
  (*first)->deadline_ = kNever;
  return *first;
}

void EventLoop::Call(Source& source, std::unique_lock<std::mutex>& lock) {
  calling_ = &source;
  lock.unlock();
  bool again = false;
  try {
    source.callback_();
  } catch (const std::bad_alloc&) {
    // Its descriptor may still be ready, so a deadline alone would not slow the loop down.
    std::this_thread::sleep_for(kPauseWithoutMemory);
    again = true;
  }
  lock.lock();
  if (again) source.deadline_ = Clock::now();
  calling_ = nullptr;
  call_ended_.notify_all();
}

void EventLoop::UpdateTimer() {
  const auto first = std::ranges::min_element(sources_, {}, &Source::deadline_);
  const Deadline next = first == sources_.end() ? kNever : (*first)->deadline_;
  if (next != timer_deadline_ && !stopping_) SetTimer(next);
}

// Setting a timerfd also clears it, so it is never read.
void EventLoop::SetTimer(Deadline deadline) {
  timer_deadline_ = deadline;
  itimerspec setting{};
  if (deadline != kNever) {
    constexpr int64_t kSecond = 1'000'000'000;
    // Zero would stop the timer.
    const int64_t at =
        std::max<int64_t>(std::chrono::nanoseconds(deadline.time_since_epoch()).count(), 1);
    setting.it_value = {at / kSecond, at % kSecond};
  }
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace xrcm::client
