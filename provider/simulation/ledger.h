// The model against which a schedule is judged: a record of every send and receive, and the rules
// that MPI and libfabric set for them. It sees only what an application sees. Each check throws
// std::runtime_error when a rule is broken. One thread.

#ifndef PROVIDER_SIMULATION_LEDGER_H_
#define PROVIDER_SIMULATION_LEDGER_H_

#include <rdma/fi_eq.h>

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "provider/common/failure.h"

namespace xrcm::ofi::simulation {

inline constexpr int kAny = -1;
inline constexpr size_t kLargestMessage = 24'000;

struct ReceiveRecord;

// Its address is the operation's context, and its number travels as the message's remote CQ data.
struct SendRecord {
  int from = 0;
  int to = 0;
  bool tagged = true;
  int tag = 0;
  size_t size = 0;
  uint64_t flags = 0;  // FI_INJECT, or a completion level.

  // The ledger fills in the rest. Times count its entries, and 0 is "not yet".
  size_t number = 0;
  std::vector<char> buffer;
  uint64_t posted_at = 0;
  uint64_t ended_at = 0;
  int code = 0;
  bool cancel_requested = false;
  const ReceiveRecord* receive = nullptr;
};

struct ReceiveRecord {
  int rank = 0;
  int source = kAny;
  bool tagged = true;
  int tag = kAny;
  size_t size = 0;
  bool discards = false;  // It claims a message, and throws it away.

  size_t number = 0;
  std::vector<char> buffer;
  uint64_t posted_at = 0;
  uint64_t ended_at = 0;
  int code = 0;
  bool cancel_requested = false;
  const SendRecord* message = nullptr;
};

class Ledger {
 public:
  // With `verbose`, it prints each entry.
  Ledger(int ranks, bool verbose) : states_(ranks, RankState::kAlive), verbose_(verbose) {}

  SendRecord& AddSend(const SendRecord& send);
  ReceiveRecord& AddReceive(const ReceiveRecord& receive);
  // These two check the completion, and then overwrite and free the buffer as an application may.
  void EndSend(SendRecord& send, int code);
  void EndReceive(ReceiveRecord& receive, const fi_cq_tagged_entry& entry, int source,
                  const Failure& failure);

  // A rank whose device broke must still end its operations. One that closed had nothing left to
  // send, unlike one that was killed.
  enum class RankState { kAlive, kBroken, kClosed, kKilled };
  // It is never called again.
  bool HasLeft(int rank) const { return states_[rank] >= RankState::kClosed; }
  void SetState(int rank, RankState state) { states_[rank] = state; }
  RankState state(int rank) const { return states_[rank]; }
  // From now on, an operation between two live ranks may fail.
  void AllowFailures() { failures_allowed_ = true; }
  // A small payload may stay with its sender, and so be lost with it.
  void AllowThrottling() { throttling_allowed_ = true; }

  std::deque<SendRecord>& sends() { return sends_; }
  std::deque<ReceiveRecord>& receives() { return receives_; }

  // For when nothing moves any more: no message that has arrived fits a receive that waits.
  void CheckNothingIsLeftToMatch() const;
  // For the end, when each live rank has received all that it can.
  void CheckEveryOperationEnded() const;
  void CheckMatchingOrder() const;

 private:
  void CheckPayload(const ReceiveRecord& receive, const fi_cq_tagged_entry& entry,
                    const Failure& failure) const;
  bool MayFail(const SendRecord& send) const;

  std::deque<SendRecord> sends_;
  std::deque<ReceiveRecord> receives_;
  std::vector<RankState> states_;
  const bool verbose_;
  bool failures_allowed_ = false;
  bool throttling_allowed_ = false;
  uint64_t now_ = 0;
};

}  // namespace xrcm::ofi::simulation

#endif  // PROVIDER_SIMULATION_LEDGER_H_
