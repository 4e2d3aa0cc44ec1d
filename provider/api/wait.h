// Waits for a condition that nothing announces, such as a free spin lock. It polls eagerly at
// first, then between naps, so that a long wait costs little CPU. Any thread.

#ifndef PROVIDER_API_WAIT_H_
#define PROVIDER_API_WAIT_H_

#include <algorithm>
#include <chrono>
#include <thread>

namespace xrcm::ofi {

// False if the time runs out first. A negative timeout never does.
template <typename Condition>
bool WaitUntil(int timeout_ms, const Condition& done) {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration kEagerFor = std::chrono::milliseconds(1);
  constexpr Clock::duration kLongestNap = std::chrono::milliseconds(1);
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::duration waited = Clock::now() - start;
    if (timeout_ms >= 0 && waited >= std::chrono::milliseconds(timeout_ms)) return false;
    if (waited < kEagerFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 16, kLongestNap));
    }
  }
  return true;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_WAIT_H_
