// The thread that waits for the sockets, the device events and the timers of all of a process's
// domains. With nothing due it sleeps without a timeout. Any thread may call it.
#ifndef CLIENT_LIB_HOST_EVENT_LOOP_H_
#define CLIENT_LIB_HOST_EVENT_LOOP_H_

#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "base/fd.h"
#include "client/lib/host/clock.h"
#include "client/lib/host/thread.h"

namespace xrcm::client {

class EventLoop {
 public:
  // A callback, with at most one deadline and one descriptor that make the loop call it. The
  // callback must not block, and must tolerate spurious calls. If it throws
  // std::bad_alloc, it is called again a little later.
  class Source {
   public:
    Source(EventLoop& loop, std::function<void()> callback);
    Source(const Source&) = delete;
    ~Source() { Close(); }

    // Replaces the last deadline. It fires once.
    void SetDeadline(Deadline deadline);
    // `events` are epoll's. It is level-triggered.
    Status Watch(int fd, uint32_t events);
    void ChangeEvents(uint32_t events);
    // Before the descriptor is closed.
    void Unwatch();
    // Waits for a call that is under way. None follows. The callback itself must not call this.
    void Close();

   private:
    friend class EventLoop;

    EventLoop& loop_;
    const std::function<void()> callback_;
    // The loop's lock guards these.
    Deadline deadline_ = kNever;
    int fd_ = -1;
    bool closed_ = false;
  };

  EventLoop() = default;
  // Every Source must have been destroyed.
  ~EventLoop();

  Status Start();

 private:
  void Run();
  // The rest need the lock.
  Source* TakeDueSource();
  void Call(Source& source, std::unique_lock<std::mutex>& lock);
  void UpdateTimer();
  void SetTimer(Deadline deadline);

  Fd epoll_;
  // Another thread can move a timerfd's deadline without waking this one.
  Fd timer_;

  std::mutex mutex_;
  std::condition_variable call_ended_;
  // A few for each domain.
  std::vector<Source*> sources_;
  const Source* calling_ = nullptr;
  Deadline timer_deadline_ = kNever;
  bool stopping_ = false;

  Thread thread_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_EVENT_LOOP_H_
