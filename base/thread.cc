#include "base/thread.h"

#include <csignal>
#include <initializer_list>

namespace xrcm {

int StartThread(const char* name, void* (*body)(void*), void* argument, pthread_t& thread) {
  // A thread inherits its creator's mask, so there is no moment at which it could take a signal.
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const int code = pthread_create(&thread, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (code == 0) pthread_setname_np(thread, name);
  return code;
}

}  // namespace xrcm
