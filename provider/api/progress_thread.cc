#include "provider/api/progress_thread.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <span>

#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

// False, with errno set, if it fails.
bool WatchDescriptor(const Fd& epoll, int fd) {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  return epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

// The thread often shares a core with a rank that computes, and its steps are short. From 6.12 on,
// Linux lets a thread with a shorter time slice preempt such a rank when it wakes. Its share of the
// CPU stays the same, and older kernels ignore the request.
void AskForShortTimeSlices() {
  // struct sched_attr, which this C library does not declare.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes = {};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  attributes.runtime_ns = 100'000;
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

ProgressThread& ProgressThread::Get() { return InstanceForProcess<ProgressThread>(); }

Failure ProgressThread::Add(Task& task, std::vector<int> event_fds) {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  const bool first = tasks_.empty();
  if (first) {
    if (Failure failure = Start()) return failure;
  }
  std::unique_lock lock(mutex_);
  task.event_fds_ = std::move(event_fds);
  if (!std::ranges::all_of(task.event_fds_, [&](int fd) { return WatchDescriptor(epoll_, fd); })) {
    const int code = errno;
    IgnoreEvents(task);
    lock.unlock();
    if (first) Stop();
    return FromErrno(code, "cannot watch an endpoint's events");
  }
  tasks_.PushBack(&task);
  return {};
}

void ProgressThread::Remove(Task& task) {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  {
    std::unique_lock lock(mutex_);
    task.leaving_ = true;
    step_ended_.wait(lock, [&] { return stepping_ != &task; });
    IgnoreEvents(task);
    tasks_.Remove(&task);
  }
  if (tasks_.empty()) Stop();
}

void ProgressThread::Wake(Task& task) {
  task.woken_ = true;
  eventfd_write(wake_.get(), 1);
}

void ProgressThread::IgnoreEvents(const Task& task) {
  for (const int fd : task.event_fds_) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

Failure ProgressThread::Start() {
  epoll_.Reset(epoll_create1(EPOLL_CLOEXEC));
  if (epoll_) wake_.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  int code = wake_ && WatchDescriptor(epoll_, wake_.get()) ? 0 : errno;
  stopping_ = false;
  const auto run = [](void* self) -> void* {
    static_cast<ProgressThread*>(self)->Run();
    return nullptr;
  };
  if (code == 0) code = StartThread("xrcm-fi", run, this, thread_);
  if (code == 0) return {};
  wake_.Reset();
  epoll_.Reset();
  return FromErrno(code, "cannot start the progress thread");
}

void ProgressThread::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(wake_.get(), 1);
  pthread_join(thread_, nullptr);
  wake_.Reset();
  epoll_.Reset();
}

void ProgressThread::Run() {
  AskForShortTimeSlices();
  for (Clock::time_point next = Clock::time_point::max();;) {
    int timeout_ms = -1;
    if (next != Clock::time_point::max()) {
      const NextStep left = std::chrono::ceil<NextStep>(next - Clock::now());
      timeout_ms = static_cast<int>(std::max(left, kAtOnce).count());
    }
    epoll_event events[64];
    const int count = epoll_wait(epoll_.get(), events, std::size(events), timeout_ms);

    std::unique_lock lock(mutex_);
    if (stopping_) return;
    for (const epoll_event& event : std::span(events, std::max(count, 0))) {
      // An event names a descriptor rather than a task, which may have been removed meanwhile.
      const int fd = event.data.fd;
      const auto owns_fd = [fd](const Task& task) {
        return std::ranges::find(task.event_fds_, fd) != task.event_fds_.end();
      };
      if (eventfd_t wakes = 0; fd == wake_.get()) {
        eventfd_read(fd, &wakes);
      } else if (Task* task = tasks_.Find(owns_fd)) {
        task->due_ = Clock::time_point::min();
      }
    }
    next = RunDueSteps(lock);
  }
}

ProgressThread::Clock::time_point ProgressThread::RunDueSteps(std::unique_lock<std::mutex>& lock) {
  const Clock::time_point now = Clock::now();
  Clock::time_point earliest = Clock::time_point::max();
  for (Task* task = tasks_.front(); task != nullptr; task = task->link_.next) {
    if (task->leaving_) continue;
    // Not at once: the application has only just left the provider, and will most likely be back to
    // do the work itself.
    if (task->woken_.exchange(false)) task->due_ = std::min(task->due_, now + kSoon);
    if (task->due_ <= now) {
      stepping_ = task;
      lock.unlock();
      const NextStep next = task->Step();
      lock.lock();
      stepping_ = nullptr;
      step_ended_.notify_all();

      task->due_ = next == kOnEvent || next == kNever ? Clock::time_point::max() : now + next;
      if (next == kNever) IgnoreEvents(*task);
    }
    earliest = std::min(earliest, task->due_);
  }
  return earliest;
}

}  // namespace xrcm::ofi
