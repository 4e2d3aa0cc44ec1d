#include "sim/softhca/lib/retrier.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "sim/softhca/lib/send_queue.h"

namespace softhca {

int Retrier::Start() {
  std::unique_lock lock(mutex_);
  if (!thread_) {
    // Where Yama is on, process_vm_writev needs this from its target.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);

    // The program's signals are not for this thread.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const auto run = [](void* self) -> void* {
      static_cast<Retrier*>(self)->Run();
      return nullptr;
    };
    pthread_t thread;
    const int error = pthread_create(&thread, nullptr, run, this);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (error != 0) return error;
    thread_ = thread;
  }
  changed_.wait(lock, [this] { return running_; });
  return 0;
}

void Retrier::Stop() {
  std::unique_lock lock(mutex_);
  if (!thread_) return;
  running_ = false;
  changed_.notify_all();
  lock.unlock();
  pthread_join(*thread_, nullptr);
}

void Retrier::Watch(SendQueue* queue, Clock::duration sleep) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(queues_, queue) == queues_.end()) queues_.push_back(queue);
  watching_ = true;
  const Clock::time_point due = Clock::now() + sleep;
  if (due < wake_at_) {
    wake_at_ = due;
    changed_.notify_all();
  }
}

void Retrier::Forget(SendQueue* queue) {
  const std::lock_guard lock(mutex_);
  std::erase(queues_, queue);
}

void Retrier::Run() {
  prctl(PR_SET_NAME, "softhca");
  pthread_mutex_lock(&life_);
  std::unique_lock lock(mutex_);
  running_ = true;
  changed_.notify_all();
  while (running_) {
    const Clock::time_point now = Clock::now();
    if (now >= wake_at_) {
      wake_at_ = RetryAll(now);
    } else {
      // Built for glibc before 2.30, this converts to the system clock, and a far time overflows.
      changed_.wait_until(lock,
                          std::min<Clock::time_point>(wake_at_, now + std::chrono::hours(24)));
    }
  }
  pthread_mutex_unlock(&life_);
}

void Retrier::PollWatched() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const Clock::time_point now = Clock::now();
  if (now < next_poll_) return;
  RetryAll(now);
  // However many queues wait, polls spend only a part of their time on them.
  next_poll_ = now + std::chrono::microseconds(queues_.size());
}

Clock::time_point Retrier::RetryAll(Clock::time_point now) {
  Clock::time_point next = Clock::time_point::max();
  std::erase_if(queues_, [&](SendQueue* queue) {
    const std::optional<Clock::time_point> due = queue->Retry(now);
    if (due) next = std::min(next, *due);
    return !due;
  });
  watching_ = !queues_.empty();
  // Counted from the end of the round, so that the thread always lets go of the lock.
  return std::max(next, Clock::now() + Clock::duration(kShortestSleep) / 10);
}

}  // namespace softhca
