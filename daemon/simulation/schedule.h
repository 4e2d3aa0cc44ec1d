// Runs one seeded schedule of the simulation.
#ifndef DAEMON_SIMULATION_SCHEDULE_H_
#define DAEMON_SIMULATION_SCHEDULE_H_

#include <cstdint>

namespace xrcm::daemon::simulation {

// Counts of the states that the schedules reached, so that a test can tell that they exercise the
// interesting cases.
struct Coverage {
  uint64_t steps = 0;
  uint64_t connections = 0;
  uint64_t adopted_connections = 0;
  uint64_t stale_addresses = 0;
  uint64_t registrations = 0;
  uint64_t evictions = 0;
};

// The same seed gives the same schedule. Throws if an invariant breaks.
void RunSchedule(uint64_t seed, Coverage& coverage, bool trace = false);

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_SCHEDULE_H_
