// What the library does about being a guest in a process: threads, signals, fork. Any thread.
#ifndef CLIENT_LIB_PROCESS_H_
#define CLIENT_LIB_PROCESS_H_

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

#include "base/fd.h"
#include "xrcm/result.h"

namespace xrcm::client {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

// Set in the child of a fork that followed WatchForks. The child has none of the library's
// threads, and shares the parent's device rings and gRPC's epoll set, so it must touch nothing.
[[gnu::visibility("hidden")]] extern bool g_forked;

void WatchForks();
// A child gets /dev/null in place of `fd`. Otherwise its copy would keep the parent's SRQs, QPs
// and sockets alive after the parent's death. A socket need not be forgotten before it is closed.
void KeepFromChildren(int fd);
void ForgetForChildren(int fd);

// A whole word, so that a post can test it together with a pointer.
using Attention = std::atomic<uintptr_t>;
// A child finds `flag` set, so code that reads it anyway need not read g_forked too.
void RaiseInChildren(Attention* flag);
void ForgetForChildren(Attention* flag);

// A thread that takes none of the application's signals. The destructor joins it.
class Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { Join(); }

  Status Start(const char* name, std::function<void()> body);
  void Join();

 private:
  std::function<void()> body_;
  pthread_t thread_{};
  bool running_ = false;
};

// A descriptor that is readable while it is raised. It costs nothing until someone asks for it.
// The caller locks.
class Flag {
 public:
  void Set(bool raised);
  Result<int> fd();

 private:
  Fd fd_;
  bool raised_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_PROCESS_H_
