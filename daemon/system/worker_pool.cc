#include "daemon/system/worker_pool.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

namespace xrcm::daemon {
namespace {

// A waiting job takes more memory than the QP that it creates, and malloc keeps freed memory. After
// a backlog this long, it is worth a few milliseconds to return that memory to the kernel.
constexpr size_t kLongBacklog = 1024;

}  // namespace

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  more_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Submit(uint64_t group, std::function<void()> work, uint32_t uid) {
  {
    const std::lock_guard lock(mutex_);
    Group& queue = queues_[group];
    queue.uid = uid;
    queue.jobs.push_back(std::move(work));
    if (threads_.size() < std::min(++unfinished_, max_threads_)) {
      threads_.emplace_back([this] { Serve(); });
    }
    had_backlog_ |= unfinished_ >= kLongBacklog;
  }
  more_.notify_one();
}

WorkerPool::Groups::iterator WorkerPool::NextTurn() {
  auto turn = queues_.upper_bound(last_group_);
  for (size_t seen = 0; seen < queues_.size(); ++seen, ++turn) {
    if (turn == queues_.end()) turn = queues_.begin();
    if (running_.count(turn->second.uid) < max_per_user_) return turn;
  }
  return queues_.end();
}

void WorkerPool::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    // A job that is held back by its user's limit needs no wake-up: the thread that finishes one of
    // that user's jobs comes back here and takes it.
    more_.wait(lock, [this] { return stopping_ || NextTurn() != queues_.end(); });
    const auto turn = NextTurn();
    if (turn == queues_.end()) return;
    last_group_ = turn->first;
    const auto running = running_.insert(turn->second.uid);
    std::function<void()> work = std::move(turn->second.jobs.front());
    turn->second.jobs.pop_front();
    if (turn->second.jobs.empty()) queues_.erase(turn);
    // The job that this thread has just finished may have kept a user at `max_per_user`. If a job
    // can still run now that this thread has taken its next one, wake another thread for it.
    if (NextTurn() != queues_.end()) more_.notify_one();

    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    running_.erase(running);
    if (--unfinished_ == 0 && std::exchange(had_backlog_, false)) {
      lock.unlock();
      malloc_trim(0);
      lock.lock();
    }
  }
}

}  // namespace xrcm::daemon
