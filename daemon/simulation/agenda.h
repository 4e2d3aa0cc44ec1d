// The clock, the random numbers and the pending tasks of one simulated schedule. One thread.
#ifndef DAEMON_SIMULATION_AGENDA_H_
#define DAEMON_SIMULATION_AGENDA_H_

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <list>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "daemon/core/types.h"

namespace xrcm::daemon::simulation {

inline void Require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

// A queue of tasks that run in order, such as one direction of a stream. The tasks of different
// lanes run in any order.
struct Lane {
  std::list<std::function<void()>> tasks;
  std::array<const bool*, 2> blocked_by{};
  bool slow = false;
  bool listed = false;
};
using LanePtr = std::shared_ptr<Lane>;

class Agenda {
 public:
  explicit Agenda(uint64_t seed) : random_(seed) {}

  uint64_t Random() { return random_(); }
  size_t Below(size_t bound) { return random_() % bound; }
  bool Percent(size_t chance) { return Below(100) < chance; }
  auto& OneOf(auto& range) { return *std::next(range.begin(), Below(range.size())); }

  LanePtr NewLane(const bool* blocker = nullptr, const bool* other_blocker = nullptr) {
    return std::make_shared<Lane>(Lane{{}, {blocker, other_blocker}, Percent(10)});
  }

  void Post(const LanePtr& lane, std::function<void()> task) {
    lane->tasks.push_back(std::move(task));
    if (!std::exchange(lane->listed, true)) lanes_.push_back(lane);
  }
  void Post(std::function<void()> task) { Post(NewLane(), std::move(task)); }

  // Drops some of the last tasks, as a breaking stream drops the messages in it.
  void LoseTail(Lane& lane) { lane.tasks.resize(Below(lane.tasks.size() + 1)); }

  // False if nothing can run.
  bool RunOne() {
    std::erase_if(lanes_,
                  [](const LanePtr& lane) { return !(lane->listed = !lane->tasks.empty()); });
    const auto blocked = std::partition(lanes_.begin(), lanes_.end(), [](const LanePtr& lane) {
      return std::ranges::none_of(lane->blocked_by, [](const bool* by) { return by && *by; });
    });
    const size_t ready = blocked - lanes_.begin();
    if (ready == 0) return false;
    Lane& lane = *lanes_[Below(ready)];
    if (lane.slow && hold_slow_lanes && Percent(90)) return true;
    const std::function<void()> task = std::move(lane.tasks.front());
    lane.tasks.pop_front();
    task();
    return true;
  }

  Time now = std::chrono::seconds(1);
  bool hold_slow_lanes = true;
  bool trace = false;

 private:
  std::mt19937_64 random_;
  std::vector<LanePtr> lanes_;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_AGENDA_H_
