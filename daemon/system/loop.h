// The daemon's one event loop. Any thread may Post; all else belongs to the loop thread.
#ifndef DAEMON_SYSTEM_LOOP_H_
#define DAEMON_SYSTEM_LOOP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fd.h"

namespace xrcm::daemon {

class Loop {
 public:
  using Task = std::function<void()>;

  // Calls its task while a descriptor is readable. It must go before the descriptor does.
  class Watch {
   public:
    Watch(Loop& loop, int fd, Task readable);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Loop& loop_;
    int fd_;
    uint64_t id_;
  };

  Loop();

  // Tasks run in the order of their posting.
  void Post(Task task);

  // Sleeps until there is work, or for `at_most`.
  void Wait(std::optional<std::chrono::microseconds> at_most);
  // Runs the work. Descriptors come first, and are looked at after the tasks were taken. So a
  // request that was sent after a process died is handled after that death.
  void Dispatch();

 private:
  Fd epoll_;
  Fd wake_;
  uint64_t last_watch_ = 0;
  std::map<uint64_t, Task> watches_;

  std::mutex mutex_;
  std::vector<Task> inbox_;
  bool sleeping_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_LOOP_H_
