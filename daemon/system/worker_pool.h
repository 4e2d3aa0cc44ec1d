// Threads for calls that block. Any thread may Submit. Jobs come in groups, which are served
// round-robin, so one domain's ten thousand jobs do not delay another domain's next one. One user's
// jobs take at most `max_per_user` threads, so even slow ones leave threads for the other users.
#ifndef DAEMON_SYSTEM_WORKER_POOL_H_
#define DAEMON_SYSTEM_WORKER_POOL_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace xrcm::daemon {

class WorkerPool {
 public:
  // Threads start as they are needed.
  explicit WorkerPool(size_t max_threads, size_t max_per_user = SIZE_MAX)
      : max_threads_(max_threads), max_per_user_(max_per_user) {}
  // Finishes all work first.
  ~WorkerPool();

  // A group belongs to one user.
  void Submit(uint64_t group, std::function<void()> work, uint32_t uid = 0);

 private:
  struct Group {
    uint32_t uid = 0;
    std::deque<std::function<void()>> jobs;
  };
  using Groups = std::map<uint64_t, Group>;

  void Serve();
  Groups::iterator NextTurn();

  const size_t max_threads_;
  const size_t max_per_user_;
  std::mutex mutex_;
  std::condition_variable more_;
  Groups queues_;
  std::multiset<uint32_t> running_;  // The user of each job that runs.
  uint64_t last_group_ = 0;
  size_t unfinished_ = 0;
  bool had_backlog_ = false;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_WORKER_POOL_H_
