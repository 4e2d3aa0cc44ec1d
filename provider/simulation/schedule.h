// Runs a few ranks through a random series of operations and faults, which a seed fixes. One
// thread.

#ifndef PROVIDER_SIMULATION_SCHEDULE_H_
#define PROVIDER_SIMULATION_SCHEDULE_H_

#include <cstdint>

namespace xrcm::ofi::simulation {

// What the schedules have exercised, so that a test can tell if they have become too tame.
struct Coverage {
  uint64_t steps = 0;
  uint64_t messages = 0;  // Delivered.
  uint64_t large_messages = 0;
  uint64_t failed_sends = 0;
  uint64_t cancelled_sends = 0;
  uint64_t cuts = 0;       // Of a wire with requests in flight.
  uint64_t repeats = 0;    // Packets that came twice or late.
  uint64_t overtakes = 0;  // Polls that found packets of one sender on two rails.
  uint64_t stalls = 0;     // Those that a sender ended with a cut.
  uint64_t deaths = 0;
  uint64_t lost_devices = 0;
  uint64_t stripes = 0;     // Transfers that were found in flight on two rails to one peer.
  uint64_t moves_back = 0;  // Senders that were found on a rail which they prefer to their last.
};

// Throws if a rule is broken. With `verbose`, it prints the operations and the faults.
void RunSchedule(uint64_t seed, Coverage& coverage, bool verbose = false);

}  // namespace xrcm::ofi::simulation

#endif  // PROVIDER_SIMULATION_SCHEDULE_H_
