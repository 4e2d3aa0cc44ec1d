// The supervisor's event loop: descriptors, timers and children. One thread owns and calls it.

#ifndef SIM_CLI_EVENT_LOOP_H_
#define SIM_CLI_EVENT_LOOP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "sim/cli/posix.h"

namespace sim {

class EventLoop {
 public:
  // Ends a subscription when it is destroyed, which its own callback may do. It must go before the
  // loop does, and before the descriptor that it watches is closed.
  using Subscription = std::shared_ptr<void>;

  // Blocks SIGCHLD, and reaps every child of the process from then on while it runs.
  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  // `events` are epoll's.
  [[nodiscard]] Subscription Watch(int fd, uint32_t events, std::function<void()> ready);
  [[nodiscard]] Subscription After(std::chrono::milliseconds delay, std::function<void()> due);
  void OnExit(pid_t child, std::function<void(int wait_status)> exited);

  void RunUntil(const std::function<bool()>& done);

 private:
  void Reap();

  Fd epoll_;
  Fd child_signals_;
  uint64_t next_id_ = 0;
  std::map<uint64_t, std::function<void()>> watchers_;
  std::map<pid_t, std::function<void(int)>> children_;
  Subscription reaper_;
};

}  // namespace sim

#endif  // SIM_CLI_EVENT_LOOP_H_
