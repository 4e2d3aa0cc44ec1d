// XRCM_SEED and XRCM_SCHEDULES choose the first seed and how many are run. A single one prints all
// its messages.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

#include "daemon/simulation/schedule.h"

namespace xrcm::daemon::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSchedules = 500;
#else
constexpr uint64_t kSchedules = 10'000;
#endif

std::string to_repeat;

void SayHowToRepeat(int signal) {
  std::ignore = write(STDERR_FILENO, to_repeat.data(), to_repeat.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

uint64_t Setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::stoull(text) : otherwise;
}

TEST(SimulationTest, NoScheduleBreaksAnInvariant) {
  for (const int signal : {SIGABRT, SIGSEGV}) std::signal(signal, SayHowToRepeat);
  const uint64_t first = Setting("XRCM_SEED", 1), count = Setting("XRCM_SCHEDULES", kSchedules);
  Coverage coverage;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    to_repeat = "repeat with XRCM_SEED=" + std::to_string(seed) + " XRCM_SCHEDULES=1\n";
    ASSERT_NO_THROW(RunSchedule(seed, coverage, count == 1)) << to_repeat;
  }
  std::cout << count << " schedules of " << coverage.steps << " steps ended with "
            << coverage.connections << " connections (" << coverage.adopted_connections
            << " adopted), " << coverage.registrations << " registrations and "
            << coverage.stale_addresses << " cached SRQ numbers that have a new owner\n";
  if (count < kSchedules) return;
  EXPECT_GT(coverage.connections, count);
  EXPECT_GT(coverage.adopted_connections, count / 10);
  EXPECT_GT(coverage.registrations, count / 10);
  EXPECT_GT(coverage.evictions, count / 20);
  EXPECT_GT(coverage.stale_addresses, count / 10);
}

TEST(SimulationTest, ASeedFixesItsSchedule) {
  Coverage once, again;
  for (uint64_t seed = 1; seed <= 10; ++seed) RunSchedule(seed, once);
  for (uint64_t seed = 1; seed <= 10; ++seed) RunSchedule(seed, again);
  EXPECT_EQ(once.steps, again.steps);
  EXPECT_EQ(once.connections, again.connections);
}

}  // namespace
}  // namespace xrcm::daemon::simulation
