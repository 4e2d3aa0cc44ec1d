// The events that the application has not read yet. Any thread.
#ifndef CLIENT_LIB_EVENTS_H_
#define CLIENT_LIB_EVENTS_H_

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "client/lib/host/poll_flag.h"
#include "xrcm/xrcm.h"

namespace xrcm::client {

struct PendingEvent {
  xrcm_event fields{};
  std::string message;
};

class EventQueue {
 public:
  static constexpr size_t kCapacity = 4096;

  // When it is full, one XRCM_EVENT_OVERFLOW stands for all but XRCM_EVENT_DOMAIN_LOST.
  void Push(const xrcm_event& fields, std::string message);
  std::optional<PendingEvent> Pop();
  // Drops the events that name a queue, an endpoint or a destination.
  void Forget(const void* handle);

  bool empty() const { return empty_.load(std::memory_order_relaxed); }
  Result<int> fd();

 private:
  void Announce();

  std::mutex mutex_;
  std::deque<PendingEvent> events_;
  std::atomic<bool> empty_ = true;
  PollFlag readable_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_EVENTS_H_
