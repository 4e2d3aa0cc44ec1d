// The application of a one-sided schedule, and its judge. Each rank exposes a *window*: a counter,
// which all ranks add to, and for each rank some *slots*, which only that rank writes and reads.
// The model sees only operations, completions and memory. It throws std::runtime_error when a rule
// is broken. One thread.

#ifndef PROVIDER_SIMULATION_RMA_MODEL_H_
#define PROVIDER_SIMULATION_RMA_MODEL_H_

#include <deque>
#include <set>
#include <vector>

#include "provider/protocol/completion_sink.h"
#include "provider/protocol/rma_operation.h"

namespace xrcm::ofi::simulation {

class RmaModel final : public CompletionSink {
 public:
  static constexpr int kMostRanks = 3;
  static constexpr int kSlotsPerRank = 2;
  static constexpr size_t kSlotSize = 40'000;

  struct Window {
    uint64_t counter;
    char slots[kMostRanks][kSlotsPerRank][kSlotSize];
  };

  enum class Kind { kWrite, kRead, kFetchAdd };
  struct Access {
    int from = 0;
    int to = 0;
    Kind kind = Kind::kWrite;
    int slot = 0;
    size_t size = 0;
    uint64_t flags = 0;
    int expected_error = 0;  // For one with a wrong key or range.

    // The model fills in the rest.
    uint64_t number = 0;
    std::vector<char> buffer;
    std::vector<char> expected;  // What a read must find, or a write leave.
    bool ended = false;
    bool failed = false;
    int notices = 0;
    uint64_t fetched = 0;
  };

  // With `orders_rma`, an access may follow an unfinished one to its slot without a fence.
  RmaModel(int ranks, bool orders_rma, bool verbose);

  Window& window(int rank) { return windows_[rank]; }
  // Adds a fence if the outcome would be undefined without one. The operation's `address` is an
  // offset in the window, and its `key` is unset.
  RmaOperation Post(Access access, size_t segments);
  // For when the call has returned.
  void OnPosted(int result);

  // From now on, operations that involve this rank may fail, or never end if they are its own.
  void NoteDeath(int rank) { dead_.insert(rank); }
  bool is_dead(int rank) const { return dead_.contains(rank); }
  void AllowTimeouts() { timeouts_allowed_ = true; }

  // For the end, when nothing moves any more. If `counted`, the targets hear of every operation.
  void CheckAtRest(bool counted) const;
  const std::deque<Access>& accesses() const { return accesses_; }

  void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                      bool wanted) override;
  void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                    const Failure& failure) override;

 private:
  struct Slot {
    std::vector<char> bytes = std::vector<char>(kSlotSize);  // After all the writes posted so far.
    int open_accesses = 0;
    bool is_uncertain = false;  // A write to it has failed, and may land at any time.
    size_t doomed_below = 0;    // The accesses with lower numbers must fail.
  };

  Slot& SlotOf(const Access& access) { return slots_[access.to][access.from][access.slot]; }
  void CheckWriteHasLanded(const Access& access);
  void End(Access& access, int code);
  void CheckCounter(int rank) const;

  const bool orders_rma_;
  const bool verbose_;
  std::vector<Window> windows_;
  Slot slots_[kMostRanks][kMostRanks][kSlotsPerRank];
  std::deque<Access> accesses_;
  std::set<int> dead_;
  bool timeouts_allowed_ = false;
};

}  // namespace xrcm::ofi::simulation

#endif  // PROVIDER_SIMULATION_RMA_MODEL_H_
