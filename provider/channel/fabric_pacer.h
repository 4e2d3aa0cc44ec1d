// Decides which of the application's polls may leave out the fabric's rails. Polling an adapter
// takes about as long as a message takes through shared memory, so a rank that is exchanging
// messages only within its node does it every few microseconds. The ChannelTable owns it.

#ifndef PROVIDER_CHANNEL_FABRIC_PACER_H_
#define PROVIDER_CHANNEL_FABRIC_PACER_H_

#include <chrono>
#include <cstdint>

namespace xrcm::ofi {

class FabricPacer {
 public:
  // Call it once for each poll. If the polls are far apart, it is true at most 32 times in a row.
  template <typename Clock>
  bool MaySkipFabric(const Clock& clock) {
    if (polls_since_local_work_ >= kLongestWait) return false;
    ++polls_since_local_work_;
    if (--polls_until_check_ != 0) [[likely]]
      return true;
    return CheckTime(clock());
  }

  // An MPI polls once more before it returns a message. Reading the clock in that poll would add to
  // the latency, so it is put off until the one after.
  void NoteLocalWork() {
    if (quiet_polls_needed_ != 0) return;
    polls_since_local_work_ = 0;
    if (++work_since_check_ < kWorkPerCheck) polls_until_check_ = 2;
  }
  void NoteFabricPoll(bool busy) {
    if (busy) {
      polls_since_local_work_ = kLongestWait;
      quiet_polls_needed_ = kQuietPolls;
    } else if (quiet_polls_needed_ != 0) {
      --quiet_polls_needed_;
    }
  }

 private:
  static constexpr uint32_t kLongestWait = 48;  // In polls, for the next local packet.
  static constexpr uint32_t kQuietPolls = 1024;
  // Reading the clock takes as long as several polls.
  static constexpr uint32_t kPollsPerCheck = 24;
  static constexpr uint32_t kWorkPerCheck = 8;
  static constexpr std::chrono::microseconds kPeriod{4};

  bool CheckTime(std::chrono::steady_clock::time_point now) {
    work_since_check_ = 0;
    const bool due = now - last_poll_ >= kPeriod;
    if (due) last_poll_ = now;
    polls_until_check_ = due ? 1 : kPollsPerCheck;
    return !due;
  }

  uint32_t polls_since_local_work_ = kLongestWait;
  uint32_t polls_until_check_ = 1;
  uint32_t work_since_check_ = 0;
  uint32_t quiet_polls_needed_ = 0;  // Empty polls of the fabric, before any is left out again.
  std::chrono::steady_clock::time_point last_poll_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_FABRIC_PACER_H_
