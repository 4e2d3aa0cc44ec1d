// A thread that takes none of the application's signals. Its owner starts and joins it.
#ifndef CLIENT_LIB_HOST_THREAD_H_
#define CLIENT_LIB_HOST_THREAD_H_

#include <pthread.h>

#include <functional>

#include "xrcm/result.h"

namespace xrcm::client {

class Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  ~Thread() { Join(); }

  Status Start(const char* name, std::function<void()> body);
  bool started() const { return started_; }
  void Join();

 private:
  std::function<void()> body_;
  pthread_t thread_{};
  bool started_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_THREAD_H_
