#include "client/lib/host/thread.h"

#include <utility>

#include "base/error.h"
#include "base/thread.h"

namespace xrcm::client {

Status Thread::Start(const char* name, std::function<void()> body) {
  body_ = std::move(body);
  const auto run = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  if (const int code = StartThread(name, run, this, thread_)) {
    return SystemError(code, "start a thread",
                       "See the limits on processes and on memory (`ulimit -u`, `ulimit -v`)");
  }
  started_ = true;
  return {};
}

void Thread::Join() {
  if (std::exchange(started_, false)) pthread_join(thread_, nullptr);
}

}  // namespace xrcm::client
