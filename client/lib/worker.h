// A domain's thread for what must not hold up its callers or its RPCs: slow verbs, timers, and the
// device's events. Any thread may call it.
#ifndef CLIENT_LIB_WORKER_H_
#define CLIENT_LIB_WORKER_H_

#include <functional>
#include <map>
#include <mutex>

#include "client/lib/process.h"

namespace xrcm::client {

class Worker {
 public:
  using Job = std::function<void()>;

  ~Worker() { Stop(); }

  Status Start();
  // Drops the jobs that have not begun, and all later ones.
  void Stop();

  // Jobs that are due run in order.
  void Run(Job job) { After(Milliseconds(0), std::move(job)); }
  void After(Milliseconds pause, Job job);
  // Returns once every earlier Run has finished.
  void Drain();
  // Calls `read` whenever `fd` is readable, until it returns false. At most one.
  void Watch(int fd, std::function<bool()> read);

 private:
  // False once it is stopped.
  bool Step();

  std::mutex mutex_;
  std::multimap<Deadline, Job> jobs_;
  Flag wake_;
  bool stopped_ = false;

  // The thread's own.
  int wake_fd_ = -1;
  int watched_fd_ = -1;
  std::function<bool()> read_watched_;

  Thread thread_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_WORKER_H_
