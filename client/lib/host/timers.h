// A domain's delayed jobs. They run on the event loop's thread, under its rules. Any thread may
// add one.
#ifndef CLIENT_LIB_HOST_TIMERS_H_
#define CLIENT_LIB_HOST_TIMERS_H_

#include <functional>
#include <map>
#include <mutex>

#include "client/lib/host/event_loop.h"

namespace xrcm::client {

class Timers {
 public:
  explicit Timers(EventLoop& loop) : source_(loop, [this] { RunFirstJob(); }) {}

  // Jobs that are due run in order. One that throws std::bad_alloc runs again.
  void After(Milliseconds pause, std::function<void()> job);
  // Waits for a job that is running. No other runs.
  void Close() { source_.Close(); }

 private:
  void RunFirstJob();

  std::mutex mutex_;
  std::multimap<Deadline, std::function<void()>> jobs_;
  EventLoop::Source source_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_TIMERS_H_
