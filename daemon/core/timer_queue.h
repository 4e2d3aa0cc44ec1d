// Actions that are due at given times. It reads no clock: its owner says what time it is. The core
// has one and the event loop another, both on the loop thread.
#ifndef DAEMON_CORE_TIMER_QUEUE_H_
#define DAEMON_CORE_TIMER_QUEUE_H_

#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "daemon/core/types.h"

namespace xrcm::daemon {

// When the timer fires, and a serial number. The default value names no timer.
using TimerId = std::pair<Time, uint64_t>;

class TimerQueue {
 public:
  TimerId Add(Time when, std::function<void()> action) {
    const TimerId id{when, ++last_serial_};
    actions_[id] = std::move(action);
    return id;
  }

  // Returns false if the timer has already fired or been cancelled.
  bool Cancel(TimerId timer) { return actions_.erase(timer) != 0; }

  std::optional<Time> NextDue() const {
    if (actions_.empty()) return std::nullopt;
    return actions_.begin()->first.first;
  }

  // Earliest first. An action may add and cancel timers.
  void FireDue(Time now) {
    while (!actions_.empty() && actions_.begin()->first.first <= now) {
      actions_.extract(actions_.begin()).mapped()();
    }
  }

 private:
  uint64_t last_serial_ = 0;
  std::map<TimerId, std::function<void()>> actions_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TIMER_QUEUE_H_
