#include "daemon/system/worker_pool.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

namespace xrcm::daemon {
namespace {

// A waiting job takes more memory than the QP that it makes, and malloc keeps what is freed. After
// a backlog of this many, that is worth the milliseconds that it takes to give it back.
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

void WorkerPool::Submit(uint64_t group, std::function<void()> work) {
  {
    const std::lock_guard lock(mutex_);
    queues_[group].push_back(std::move(work));
    if (threads_.size() < std::min(++unfinished_, max_threads_)) {
      threads_.emplace_back([this] { Serve(); });
    }
    had_backlog_ |= unfinished_ >= kLongBacklog;
  }
  more_.notify_one();
}

void WorkerPool::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    more_.wait(lock, [this] { return stopping_ || !queues_.empty(); });
    if (queues_.empty()) return;
    auto turn = queues_.upper_bound(last_group_);
    if (turn == queues_.end()) turn = queues_.begin();
    last_group_ = turn->first;
    std::function<void()> work = std::move(turn->second.front());
    turn->second.pop_front();
    if (turn->second.empty()) queues_.erase(turn);

    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    if (--unfinished_ == 0 && std::exchange(had_backlog_, false)) {
      lock.unlock();
      malloc_trim(0);
      lock.lock();
    }
  }
}

}  // namespace xrcm::daemon
