// Starts the provider's own threads.

#ifndef PROVIDER_THREAD_H_
#define PROVIDER_THREAD_H_

#include <pthread.h>
#include <signal.h>

#include <functional>
#include <memory>
#include <thread>

namespace xrcm::ofi {

// The thread has every signal blocked from its start, so it takes none from the application.
inline std::thread StartThread(const char* name, std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before);
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_THREAD_H_
