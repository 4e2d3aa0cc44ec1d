#include "client/lib/host/verbs_thread.h"

#include <algorithm>

namespace xrcm::client {

VerbsThread::Queue::Queue(VerbsThread& thread) : thread_(thread) {
  const std::lock_guard lock(thread_.mutex_);
  thread_.queues_.push_front(this);
}

VerbsThread::Queue::~Queue() {
  Cancel();
  const std::lock_guard lock(thread_.mutex_);
  thread_.queues_.remove(this);
}

void VerbsThread::Queue::Run(Job job) {
  std::unique_lock lock(thread_.mutex_);
  Thread& thread = thread_.thread_;
  if (!thread.started() && !thread.Start("xrcm-verbs", [&self = thread_] { self.RunJobs(); })) {
    lock.unlock();
    return job();
  }
  jobs_.push_back(std::move(job));
  thread_.job_added_.notify_one();
}

void VerbsThread::Queue::Drain() {
  std::unique_lock lock(thread_.mutex_);
  thread_.job_ended_.wait(lock, [this] { return jobs_.empty() && !running_; });
}

void VerbsThread::Queue::Cancel() {
  // A job may own a QP, whose destruction is slow. So these go after the lock.
  std::list<Job> dropped;
  std::unique_lock lock(thread_.mutex_);
  dropped.swap(jobs_);
  thread_.job_ended_.wait(lock, [this] { return !running_; });
}

VerbsThread::~VerbsThread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  job_added_.notify_one();
  thread_.Join();
}

void VerbsThread::RunJobs() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto next =
        std::ranges::find_if(queues_, [](const Queue* queue) { return !queue->jobs_.empty(); });
    if (next == queues_.end()) {
      job_added_.wait(lock);
      continue;
    }
    Queue& queue = **next;
    queues_.splice(queues_.end(), queues_, next);
    Job job = std::move(queue.jobs_.front());
    queue.jobs_.pop_front();
    queue.running_ = true;
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    queue.running_ = false;
    job_ended_.notify_all();
  }
}

}  // namespace xrcm::client
