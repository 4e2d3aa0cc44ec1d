// What the channels of an endpoint are given: its rails, a clock, and their limits. Plain values.

#ifndef PROVIDER_CHANNEL_OPTIONS_H_
#define PROVIDER_CHANNEL_OPTIONS_H_

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "provider/rail/rail.h"

namespace xrcm::ofi {

using TimePoint = std::chrono::steady_clock::time_point;

// A *tick* is the channels' timer. These are the times between two ticks.
inline constexpr std::chrono::milliseconds kTickWhileSending(100);
inline constexpr std::chrono::milliseconds kNoTicks = std::chrono::milliseconds::max();

struct ChannelOptions {
  // At least one, in the order of their indexes. They all have the endpoint's address.
  std::vector<Rail*> rails;
  Rail* local_rail = nullptr;  // For peers on this node, if it is not null.
  std::function<TimePoint()> clock;
  std::chrono::milliseconds timeout{0};  // How long a peer may stay out of reach.
  // The latest peers to have gone keep their channels, so that a send to one fails at once.
  size_t remembered_gone_peers = 16;
  // A shorter stripe would save less time on the wire than its request costs.
  uint32_t smallest_stripe = 32 << 10;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_OPTIONS_H_
