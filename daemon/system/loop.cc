#include "daemon/system/loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

constexpr uint64_t kWakeId = 0;
// More than a node has ranks, which may all end at once.
constexpr int kEventsPerTurn = 1024;

void AddToEpoll(int epoll, int fd, uint32_t events, uint64_t id) {
  epoll_event event{.events = events, .data = {.u64 = id}};
  if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
    Fatal(SystemError(errno, "watch a descriptor"));
  }
}

}  // namespace

Loop::Watch::Watch(Loop& loop, int fd, Task readable)
    : loop_(loop), fd_(fd), id_(++loop.last_watch_) {
  AddToEpoll(loop_.epoll_.get(), fd, EPOLLIN, id_);
  loop_.watches_[id_] = std::move(readable);
}

Loop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.watches_.erase(id_);
}

Loop::Loop()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      wake_soon_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
  // Edge-triggered, so each write wakes the loop and the counter never has to be read.
  AddToEpoll(epoll_.get(), wake_.get(), EPOLLIN | EPOLLET, kWakeId);
  AddToEpoll(epoll_.get(), wake_soon_.get(), EPOLLIN | EPOLLET, kWakeId);
}

void Loop::Post(Task task) {
  std::unique_lock lock(mutex_);
  inbox_.push_back(std::move(task));
  if (!std::exchange(sleeping_, false)) return;
  lock.unlock();
  eventfd_write(wake_.get(), 1);
}

void Loop::PostSoon(Task task) {
  const std::lock_guard lock(mutex_);
  inbox_.push_back(std::move(task));
  if (!sleeping_ || inbox_.size() > 1) return;
  constexpr itimerspec kSoon{.it_value = {.tv_nsec = 2'000'000}};
  timerfd_settime(wake_soon_.get(), 0, &kSoon, nullptr);
}

void Loop::AllowStandIns(StandInTurn turn) {
  loop_has_turn_.lock();
  stand_in_turn_ = std::move(turn);
}

void Loop::RunOrPost(Task task) {
  std::unique_lock lock(mutex_);
  const std::unique_lock turn =
      sleeping_ ? std::unique_lock(turn_, std::try_to_lock) : std::unique_lock<std::mutex>();
  // A ready descriptor comes first, as in Dispatch, and only the loop thread serves those.
  if (!turn || !stand_in_turn_ || !inbox_.empty() || HasReadyDescriptor()) {
    inbox_.push_back(std::move(task));
    if (std::exchange(sleeping_, false)) eventfd_write(wake_.get(), 1);
    return;
  }
  sleeping_ = false;
  lock.unlock();
  const std::optional<Time> owners = stand_in_turn_(std::exchange(task, nullptr));
  const Time next = std::min(owners.value_or(Time::max()), timers_.NextDue().value_or(Time::max()));
  lock.lock();
  sleeping_ = inbox_.empty() && next >= wake_at_;
  if (!sleeping_) eventfd_write(wake_.get(), 1);
}

bool Loop::HasReadyDescriptor() {
  epoll_event ignored;
  return epoll_wait(epoll_.get(), &ignored, 1, 0) != 0;
}

TimerId Loop::RunAfter(Time delay, Task task) {
  return timers_.Add(SinceBoot() + delay, std::move(task));
}

bool Loop::Wait(std::optional<Time> at_most) {
  {
    const std::lock_guard lock(mutex_);
    if (!inbox_.empty()) return true;
    sleeping_ = true;
  }
  if (const std::optional<Time> due = timers_.NextDue()) {
    at_most = std::min(at_most.value_or(Time::max()), *due - SinceBoot());
  }
  const int64_t ms =
      at_most ? std::clamp<int64_t>(std::chrono::ceil<std::chrono::milliseconds>(*at_most).count(),
                                    0, INT32_MAX)
              : -1;
  // Early by epoll's resolution, so that the timer which it sleeps for does not count as a new one.
  wake_at_ = at_most ? SinceBoot() + *at_most - std::chrono::milliseconds(1) : Time::max();
  const bool lends_turn = loop_has_turn_.owns_lock();
  if (lends_turn) loop_has_turn_.unlock();
  epoll_event ignored;
  const bool has_work = epoll_wait(epoll_.get(), &ignored, 1, static_cast<int>(ms)) > 0;
  if (lends_turn) loop_has_turn_.lock();
  return has_work;
}

void Loop::Dispatch() {
  std::vector<Task> tasks;
  {
    const std::lock_guard lock(mutex_);
    sleeping_ = false;
    tasks.swap(inbox_);
  }
  std::array<epoll_event, kEventsPerTurn> events;
  const int ready = epoll_wait(epoll_.get(), events.data(), kEventsPerTurn, 0);
  for (int i = 0; i < ready; ++i) {
    const auto watch = watches_.find(uint64_t{events[i].data.u64});
    // A copy, since the task may end its own watch.
    if (watch != watches_.end()) Task(watch->second)();
  }
  for (Task& task : tasks) std::exchange(task, nullptr)();
  timers_.FireDue(SinceBoot());
}

}  // namespace xrcm::daemon
