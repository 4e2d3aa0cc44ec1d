// The library's two threads, which all of a process's domains share. Each domain holds one of these
// objects. The threads have ended by the time that the last has been destroyed. Any thread but
// those two may make or destroy one.
#ifndef CLIENT_LIB_HOST_SHARED_THREADS_H_
#define CLIENT_LIB_HOST_SHARED_THREADS_H_

#include <memory>

#include "client/lib/host/event_loop.h"
#include "client/lib/host/verbs_thread.h"

namespace xrcm::client {

class SharedThreads {
 public:
  struct Both {
    EventLoop loop;
    VerbsThread verbs;
  };

  static Result<SharedThreads> Acquire();
  SharedThreads(SharedThreads&&) noexcept = default;
  ~SharedThreads();

  EventLoop& loop() { return both_->loop; }
  VerbsThread& verbs() { return both_->verbs; }

 private:
  explicit SharedThreads(std::shared_ptr<Both> both) : both_(std::move(both)) {}

  std::shared_ptr<Both> both_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_SHARED_THREADS_H_
