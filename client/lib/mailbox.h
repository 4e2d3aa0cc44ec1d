// How other threads reach an endpoint: they leave tasks, which the endpoint's own thread runs. So
// the endpoint needs no lock, and its data path pays one load to learn that there is nothing.
#ifndef CLIENT_LIB_MAILBOX_H_
#define CLIENT_LIB_MAILBOX_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "client/lib/process.h"

namespace xrcm::client {

class Endpoint;

class Mailbox {
 public:
  using Task = std::function<void(Endpoint&)>;
  // An endpoint that is never polled keeps only the latest task of each topic but kNone.
  enum class Topic { kNone, kResumed, kPortUp };

  Mailbox() { RaiseInChildren(&raised_); }
  ~Mailbox() { ForgetForChildren(&raised_); }

  // Any thread. False once the endpoint is gone.
  bool Post(Task task, Topic topic = Topic::kNone);

  // The rest is for the endpoint's thread.
  const Attention& raised() const { return raised_; }
  Clock::time_point raised_at();
  // For work of the endpoint's own.
  void Raise();
  void LowerIfEmpty();
  std::vector<Task> Take();
  // False if the deadline came before a task.
  bool Wait(Deadline deadline);
  // Drops the tasks, and refuses more.
  void Close();
  Result<int> fd();

 private:
  void SetRaised(bool raised);

  Attention raised_ = 0;
  std::mutex mutex_;
  Clock::time_point raised_at_;
  std::condition_variable posted_;
  std::vector<std::pair<Topic, Task>> tasks_;
  Flag readable_;
  bool closed_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_MAILBOX_H_
