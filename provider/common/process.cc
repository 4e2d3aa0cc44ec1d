#include "provider/common/process.h"

#include <csignal>
#include <cstdlib>

namespace xrcm::ofi {

std::string_view ReadVariable(const char* name) {
  const char* const value = secure_getenv(name);
  return value != nullptr ? value : "";
}

int StartThread(const char* name, void* (*body)(void*), void* argument, pthread_t& thread) {
  // A thread inherits its creator's mask, so there is no moment at which it could take a signal.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int code = pthread_create(&thread, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (code == 0) pthread_setname_np(thread, name);
  return code;
}

// Two threads may both install the handler. A fork then counts twice, which does no harm.
int WatchForks() {
  static constinit std::atomic<bool> watching = false;
  if (watching) return 0;
  const int code = pthread_atfork(nullptr, nullptr, [] { ++ProcessStamp::forks_; });
  if (code == 0) watching = true;
  return code;
}

}  // namespace xrcm::ofi
