#include "client/lib/events.h"

namespace xrcm::client {

void EventQueue::Push(const xrcm_event& fields, std::string message) {
  const std::lock_guard lock(mutex_);
  if (events_.size() < kCapacity || fields.type == XRCM_EVENT_DOMAIN_LOST) {
    events_.push_back({fields, std::move(message)});
  } else if (events_.size() == kCapacity && events_.back().fields.type != XRCM_EVENT_OVERFLOW) {
    events_.push_back({{.type = XRCM_EVENT_OVERFLOW},
                       "events were dropped: " + std::to_string(kCapacity) + " were unread"});
  }
  Announce();
}

std::optional<PendingEvent> EventQueue::Pop() {
  const std::lock_guard lock(mutex_);
  if (events_.empty()) return std::nullopt;
  PendingEvent event = std::move(events_.front());
  events_.pop_front();
  Announce();
  return event;
}

void EventQueue::Forget(const void* handle) {
  const std::lock_guard lock(mutex_);
  std::erase_if(events_, [handle](const PendingEvent& event) {
    const xrcm_event& about = event.fields;
    return about.queue == handle || about.endpoint == handle || about.destination == handle;
  });
  Announce();
}

Result<int> EventQueue::fd() {
  const std::lock_guard lock(mutex_);
  return readable_.fd();
}

void EventQueue::Announce() {
  empty_ = events_.empty();
  readable_.Set(!events_.empty());
}

}  // namespace xrcm::client
