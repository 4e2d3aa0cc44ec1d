// The library's one clock.
#ifndef CLIENT_LIB_HOST_CLOCK_H_
#define CLIENT_LIB_HOST_CLOCK_H_

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace xrcm::client {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

inline constexpr Deadline kNever = Deadline::max();

// As a timeout for poll(2).
inline int MillisecondsUntil(Deadline deadline) {
  const int64_t left = std::chrono::ceil<Milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX));
}

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_CLOCK_H_
