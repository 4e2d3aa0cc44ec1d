// An endpoint's connection to one node, and its state machine. The object lasts as long as the
// endpoint; its QP and its ring are those of one generation. For the endpoint's thread.
//
//   kIdle -> kWanted -> kConnecting -> kOpen -> kDraining -> kIdle
//               ^            |           |         |
//               +- a pause --+           +---> kBroken ----> kIdle
#ifndef CLIENT_LIB_ENDPOINT_CONNECTION_H_
#define CLIENT_LIB_ENDPOINT_CONNECTION_H_

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/lib/endpoint/destination.h"
#include "client/lib/endpoint/ring_size.h"
#include "verbs_core/qp.h"

namespace xrcm::client {

class Endpoint;

class Connection : public PostTarget {
 public:
  enum class State : uint8_t {
    kIdle,
    kWanted,  // Queued for an attempt, or pausing between two.
    kConnecting,
    kOpen,
    kDraining,  // It takes no new posts. The QP goes once those in flight have finished.
    kBroken,    // The same, with the QP in ERR.
  };

  // `node` comes from Domain::Intern.
  Connection(Endpoint& endpoint, const std::string* node, const ForkFlag& raised)
      : PostTarget{.raised = &raised}, endpoint_(endpoint), node_(*node) {}

  Endpoint& endpoint() const { return endpoint_; }
  const std::string& node() const { return node_; }
  State state() const { return state_; }
  uint64_t generation() const { return generation_; }
  bool is_being_made() const { return state_ == State::kWanted || state_ == State::kConnecting; }
  bool is_closing() const { return state_ == State::kDraining || state_ == State::kBroken; }
  bool has_verdicts() const { return !verdicts.withheld.empty() || verdicts.untaken != 0; }
  // Posts wait until the caller has taken these, so that none overtakes what it will send again.
  bool has_failures() const { return !verdicts.withheld.empty() || verdicts.untaken_failures != 0; }

  // The transitions.
  // Asks for it to be open by `deadline`. True if an attempt must now be queued.
  bool Want(Deadline deadline);
  void BeginAttempt();
  // With `send_qp` in RTS.
  void Open();
  // To kDraining or kBroken.
  void StopPosts(State state);
  // To kIdle. Gives the QP, for the caller to destroy.
  verbs::SendQp Reset();
  // To kWanted, after the Reset of an attempt that lacked a QP. That does not count as a failure.
  void WaitForTurn() { state_ = only_hinted ? State::kIdle : State::kWanted; }
  // After the Reset of a failed attempt. Gives the pause before the next, or nothing to give up.
  std::optional<Milliseconds> RetryOrGiveUp(const Error& error);

  // Extends the deadline by the time during which the caller did not poll.
  void Postpone(Clock::duration absence) { deadline_ += absence; }
  Deadline deadline() const { return deadline_; }
  // In a row, while it is still being made.
  int failed_attempts() const { return is_being_made() ? failed_attempts_ : 0; }
  // Why the last attempt gave up, or null.
  const Error* failure() const { return failure_ ? &*failure_ : nullptr; }
  // After a connect gives up, posts return its error: at least once, and for one second. Then this
  // gives null, and the next post starts a new attempt.
  const Error* TakeFailureForPost();
  // The last attempt is often only cut short by the deadline, so this adds why the first failed.
  std::string WithFirstCause(const std::string& cause) const;

  // The fast path of a post keeps no time. So this looks for posts since its last call, and takes
  // them to have been made `now`.
  void NoteUse(Clock::time_point now);
  Clock::time_point last_use() const { return last_use_; }

  // Its destinations that have neither failed nor been released, by rank and index.
  std::unordered_multimap<uint64_t, Destination*> destinations;
  // How many of them are not lazy.
  size_t users = 0;

  // The current generation's. `send_qp` is empty while the verbs thread has it.
  verbs::SendQp send_qp;
  verbs::Qpn send_qpn{};
  RingSize depth;
  std::optional<Grant> grant;
  // How often the daemon has answered this attempt that it has no answer yet.
  uint8_t rounds = 0;
  // Its share of the CqBudget.
  size_t cq_entries = 0;

  // Whether to connect again once it has drained.
  bool reconnect = false;
  // The application has been told that it is lost, and not yet that it is repaired.
  bool repairing = false;
  // It is draining because an adapter is out of QPs.
  bool evicted = false;
  Clock::time_point evicted_at;  // When that last began.
  // Nobody has asked for it yet. If it fails, or would have to wait for a QP, it is forgotten.
  bool only_hinted = false;
  // The daemon has given its next attempt a turn. See QpTurns.
  bool has_turn = false;
  // A post was refused, and none has been made since.
  bool post_waits = false;
  // A post has taken the slow path since the last NoteUse.
  bool posted_slowly = false;

  // Verdicts keeps these.
  struct {
    // Failed requests, until the QP has flushed all of them and the first has its verdict.
    std::vector<xrcm_completion> withheld;
    xrcm_verdict of_flushed = XRCM_VERDICT_UNKNOWN;
    // The generation whose first failure the daemon is being asked about, or 0.
    uint64_t checking = 0;
    // How many wait for the caller's polls.
    size_t untaken = 0;
    size_t untaken_failures = 0;
  } verdicts;

 private:
  Endpoint& endpoint_;
  const std::string& node_;
  State state_ = State::kIdle;
  uint64_t generation_ = 0;

  Clock::time_point last_use_;
  const Slot* head_at_last_use_ = nullptr;

  Deadline deadline_;
  int failed_attempts_ = 0;  // In a row.
  std::string first_cause_;
  std::optional<Error> failure_;
  bool failure_reported_ = false;
  Deadline report_failure_until_;
};

// The key of Connection::destinations.
constexpr uint64_t Pack(QueueKey key) { return uint64_t{key.rank} << 32 | key.index; }

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CONNECTION_H_
