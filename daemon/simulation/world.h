// Three daemons and their ranks, driven through one seeded schedule of requests and faults.
#ifndef DAEMON_SIMULATION_WORLD_H_
#define DAEMON_SIMULATION_WORLD_H_

#include <deque>

#include "daemon/simulation/network.h"
#include "daemon/simulation/rank.h"

namespace xrcm::daemon::simulation {

// Low, so that even short schedules fill the quarantine.
inline constexpr uint32_t kQuarantineLimit = 8;

struct World {
  explicit World(uint64_t seed) : agenda(seed), network(agenda) {}

  Agenda agenda;
  GroundTruth truth;
  Network network;
  std::deque<Host> hosts;
  std::deque<Rank> ranks;
};

// The checks below are in invariants.cc. Each throws an exception with the number of the broken
// invariant and what was seen.

// What holds after every step.
void CheckSafety(const World& world);
// What holds once the faults have stopped and all work is done.
void CheckSettled(const World& world);
// What holds once every rank has died, too.
void CheckEmpty(const World& world);

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_WORLD_H_
