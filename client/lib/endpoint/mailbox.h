// How other threads reach an endpoint: they leave tasks, which the endpoint's own thread runs in
// its next call. So the endpoint needs no lock, and its data path pays one load to learn that no
// task is waiting. That load is of the mailbox's flag, which is *raised* while the endpoint has
// work.
#ifndef CLIENT_LIB_ENDPOINT_MAILBOX_H_
#define CLIENT_LIB_ENDPOINT_MAILBOX_H_

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "client/lib/host/clock.h"
#include "client/lib/host/fork.h"
#include "client/lib/host/poll_flag.h"

namespace xrcm::client {

class Mailbox {
 public:
  using Task = std::function<void()>;
  // Only the latest task of a topic is kept, so that an endpoint that is never polled stays small.
  enum class Topic { kNone, kResumed, kPortUp };

  // `wake` is called after each post, for a thread that waits for one.
  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  // Any thread may call these two. Post gives false once the endpoint is gone.
  bool Post(Task task, Topic topic = Topic::kNone);
  // Memory ran out in the middle of an update, so the endpoint's state cannot be trusted. The flag
  // stays raised from now on.
  void ReportOutOfMemory() noexcept;

  // The rest is for the endpoint's thread.
  // A forked child finds it raised too, which keeps it off the fast path at no cost.
  const ForkFlag& raised() const { return raised_; }
  Clock::time_point raised_at();
  bool out_of_memory() const { return out_of_memory_; }
  // Whether a wait for other threads is over.
  bool HasNews();
  // Raises the flag if there are tasks or `has_own_work`, and otherwise lowers it.
  void UpdateFlag(bool has_own_work);
  std::vector<Task> Take();
  // Drops the tasks, and refuses more.
  void Close();
  // Readable while the flag is raised.
  Result<int> fd();

 private:
  void SetRaised(bool raised);

  ForkFlag raised_;
  std::atomic<bool> out_of_memory_ = false;
  const std::function<void()> wake_;
  std::mutex mutex_;
  Clock::time_point raised_at_;
  std::vector<std::pair<Topic, Task>> tasks_;
  PollFlag readable_;
  bool closed_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_MAILBOX_H_
