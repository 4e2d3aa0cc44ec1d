#include "client/lib/host/thread.h"

#include <csignal>
#include <utility>

#include "base/error.h"

namespace xrcm::client {

Status Thread::Start(const char* name, std::function<void()> body) {
  body_ = std::move(body);
  const auto run = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  // A thread inherits its creator's mask, so there is no moment at which it could take a signal.
  sigset_t blocked, before;
  sigfillset(&blocked);
  // A fault must still reach the application's crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const int code = pthread_create(&thread_, nullptr, run, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (code != 0) {
    return SystemError(code, "start a thread",
                       "See the limits on processes and on memory (`ulimit -u`, `ulimit -v`)");
  }
  started_ = true;
  pthread_setname_np(thread_, name);
  return {};
}

void Thread::Join() {
  if (std::exchange(started_, false)) pthread_join(thread_, nullptr);
}

}  // namespace xrcm::client
