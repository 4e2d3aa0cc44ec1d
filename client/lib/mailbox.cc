#include "client/lib/mailbox.h"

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
  posted_.notify_one();
  return true;
}

Clock::time_point Mailbox::raised_at() {
  const std::lock_guard lock(mutex_);
  return raised_at_;
}

void Mailbox::Raise() {
  const std::lock_guard lock(mutex_);
  SetRaised(true);
}

void Mailbox::LowerIfEmpty() {
  const std::lock_guard lock(mutex_);
  SetRaised(!tasks_.empty());
}

std::vector<Mailbox::Task> Mailbox::Take() {
  const std::lock_guard lock(mutex_);
  std::vector<Task> tasks;
  tasks.reserve(tasks_.size());
  for (auto& [topic, task] : tasks_) tasks.push_back(std::move(task));
  tasks_.clear();
  return tasks;
}

bool Mailbox::Wait(Deadline deadline) {
  std::unique_lock lock(mutex_);
  return posted_.wait_until(lock, deadline, [this] { return !tasks_.empty(); });
}

void Mailbox::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  tasks_.clear();
}

Result<int> Mailbox::fd() {
  const std::lock_guard lock(mutex_);
  return readable_.fd();
}

void Mailbox::SetRaised(bool raised) {
  if (raised && raised_.load(std::memory_order_relaxed) == 0) raised_at_ = Clock::now();
  raised_.store(raised, std::memory_order_relaxed);
  readable_.Set(raised);
}

}  // namespace xrcm::client
