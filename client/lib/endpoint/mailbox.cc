#include "client/lib/endpoint/mailbox.h"

namespace xrcm::client {

bool Mailbox::Post(Task task, Topic topic) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return false;
    if (topic != Topic::kNone) {
      std::erase_if(tasks_, [topic](const auto& entry) { return entry.first == topic; });
    }
    tasks_.emplace_back(topic, std::move(task));
    SetRaised(true);
  }
  wake_();
  return true;
}

void Mailbox::ReportOutOfMemory() noexcept {
  {
    const std::lock_guard lock(mutex_);
    out_of_memory_ = true;
    SetRaised(true);
  }
  wake_();
}

Clock::time_point Mailbox::raised_at() {
  const std::lock_guard lock(mutex_);
  return raised_at_;
}

bool Mailbox::HasNews() {
  const std::lock_guard lock(mutex_);
  return !tasks_.empty() || out_of_memory_;
}

void Mailbox::UpdateFlag(bool has_own_work) {
  // A healthy endpoint takes no lock.
  if (!has_own_work && !raised_.set()) return;
  const std::lock_guard lock(mutex_);
  SetRaised(has_own_work || !tasks_.empty() || out_of_memory_);
}

std::vector<Mailbox::Task> Mailbox::Take() {
  const std::lock_guard lock(mutex_);
  std::vector<Task> tasks;
  tasks.reserve(tasks_.size());
  for (auto& [topic, task] : tasks_) tasks.push_back(std::move(task));
  tasks_.clear();
  return tasks;
}

void Mailbox::Close() {
  // A task may own a QP, whose destruction is slow. So these go after the lock.
  std::vector<std::pair<Topic, Task>> dropped;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  dropped.swap(tasks_);
}

Result<int> Mailbox::fd() {
  const std::lock_guard lock(mutex_);
  return readable_.fd();
}

void Mailbox::SetRaised(bool raised) {
  if (raised && !raised_.set()) raised_at_ = Clock::now();
  raised_.word.store(raised, std::memory_order_relaxed);
  readable_.Set(raised);
}

}  // namespace xrcm::client
