// Decides on which thread an endpoint's work runs, and brings results back through its mailbox.
// For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_SCHEDULER_H_
#define CLIENT_LIB_ENDPOINT_SCHEDULER_H_

#include <functional>
#include <memory>

#include "client/lib/domain.h"
#include "client/lib/endpoint/mailbox.h"

namespace xrcm::client {

class Scheduler {
 public:
  explicit Scheduler(Domain& domain);

  // Any thread may use it. A callback that can outlive the endpoint keeps a copy of the pointer.
  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

  void RunTasks();
  // Runs `step`, and tasks as they come, until `step` gives true or the deadline passes.
  void Block(Deadline deadline, const std::function<bool()>& step);
  // Runs slow verbs on the verbs thread, or on this one if it is inside Block anyway.
  void RunVerbs(std::function<void()> job);
  void After(Milliseconds pause, Mailbox::Task task);

  // Waits until this endpoint's slow verbs have finished.
  void DrainVerbs() { verbs_.Drain(); }
  // Drops all jobs and tasks, and waits only for a job that has begun.
  void Close();

 private:
  const std::shared_ptr<Mailbox> mailbox_;
  Domain& domain_;
  VerbsThread::Queue verbs_;
  bool blocked_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_SCHEDULER_H_
