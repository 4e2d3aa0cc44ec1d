// The thread that creates, modifies and destroys QPs for all of a process's endpoints, so that a
// post or a poll never waits for the adapter's firmware. It starts with its first job.
#ifndef CLIENT_LIB_HOST_VERBS_THREAD_H_
#define CLIENT_LIB_HOST_VERBS_THREAD_H_

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "client/lib/host/thread.h"

namespace xrcm::client {

class VerbsThread {
 public:
  using Job = std::function<void()>;

  // The jobs of one endpoint, which run in order. Queues take turns, one job each. Any thread may
  // call Run, and one at a time the rest.
  class Queue {
   public:
    explicit Queue(VerbsThread& thread);
    Queue(const Queue&) = delete;
    ~Queue();

    // The job must not throw. If the process can start no thread, it runs inside this call.
    void Run(Job job);
    // Returns once every job has finished.
    void Drain();
    // Drops the jobs that have not begun, and waits for one that has.
    void Cancel();

   private:
    friend class VerbsThread;

    VerbsThread& thread_;
    // The thread's lock guards these.
    std::list<Job> jobs_;
    bool running_ = false;
  };

  VerbsThread() = default;
  // Every Queue must have been destroyed.
  ~VerbsThread();

 private:
  void RunJobs();

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::condition_variable job_ended_;
  // The one that was served last is at the back.
  std::list<Queue*> queues_;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_VERBS_THREAD_H_
