// The choices of the in-flight mode: how each request of a send queue crosses the wire. They depend
// only on the fabric's seed and on which request it is. It belongs to a SendQueue, and is used
// under that queue's lock.

#ifndef SIM_SOFTHCA_LIB_FLIGHT_PLAN_H_
#define SIM_SOFTHCA_LIB_FLIGHT_PLAN_H_

#include <chrono>
#include <cstdint>
#include <random>

#include "sim/softhca/common/wire.h"

namespace softhca {

// The default is a request that takes no time, and waits for the one before it to complete.
struct Flight {
  Clock::duration to_arrive{};  // From the post until its first packet arrives.
  Clock::duration to_finish{};  // From there to its last packet. Zero: they arrive together.
  Clock::duration to_answer{};  // From there until the answer is back.
  uint8_t head_in_256ths = 0;   // How many of its packets arrive first, if `to_finish` is set.
  bool pipelined = false;       // It goes out while earlier requests are still unanswered.
};

class FlightPlan {
 public:
  // `queue` counts the send queues of a context, in the order of their creation.
  FlightPlan(uint32_t seed, uint32_t node, uint32_t queue) {
    std::seed_seq words = {seed, node, queue};
    random_.seed(words);
  }

  Flight Next() {
    return {.to_arrive = Delay(),
            .to_finish = OneIn(2) ? Delay() : Clock::duration{},
            .to_answer = Delay(),
            .head_in_256ths = static_cast<uint8_t>(random_()),
            .pipelined = !OneIn(8)};
  }

 private:
  bool OneIn(uint32_t count) { return random_() % count == 0; }

  // The rare long delay gives a fault, or another process, time to overtake the request.
  Clock::duration Delay() {
    const uint32_t longest_us = OneIn(32) ? 2000 : 20;
    return std::chrono::microseconds(1 + random_() % longest_us);
  }

  std::minstd_rand random_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_FLIGHT_PLAN_H_
