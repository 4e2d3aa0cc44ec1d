// What an endpoint knows of one node, and of each destination there. For the endpoint's thread.
#ifndef CLIENT_LIB_CONNECTION_H_
#define CLIENT_LIB_CONNECTION_H_

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/lib/messages.h"
#include "client/lib/ring.h"
#include "client/lib/ring_size.h"
#include "verbs_core/qp.h"

struct xrcm_destination {};

namespace xrcm::client {

class Endpoint;
struct Connection;

// All that the fast path of a post reads of a connection.
struct Lane {
  Ring ring;
  ibv_qp* qp = nullptr;
  // The endpoint's Mailbox::raised.
  const Attention* attention = nullptr;
  ibv_send_wr* ignored_bad_wr = nullptr;
};

// It never has room, which spares a post the question whether its destination is open.
[[gnu::visibility("hidden")]] inline constinit Lane g_closed_lane;

struct Destination : xrcm_destination {
  enum class Phase : uint8_t { kLazy, kAsking, kResolved, kFailed };

  bool known() const { return incarnation != 0; }
  // Whether posts may go to the device.
  bool open() const { return lane != &g_closed_lane; }
  void Close() { lane = &g_closed_lane; }

  // Its connection while it is open.
  Lane* lane = &g_closed_lane;
  uint32_t srqn = 0;

  uint32_t references = 1;
  Connection* connection = nullptr;
  QueueKey key;
  void* user_data = nullptr;
  std::list<Destination>::iterator position;

  Phase phase = Phase::kLazy;
  bool must_exist = false;
  // A queued or running resolve points to it.
  bool pinned = false;
  // It has been open, so completions may point to it.
  bool used = false;
  uint8_t rounds = 0;  // Of the current resolve.
  uint32_t timeout_ms = 0;
  Deadline deadline;
  // The generation that was open when it was last asked for, or 0.
  uint64_t asked_under = 0;

  uint64_t incarnation = 0;
  Epoch epoch;
  std::string data;
  // With kFailed, for good. With kResolved, why its epoch could not be refreshed.
  std::shared_ptr<const Error> error;
};

// It lasts as long as its endpoint; its QP and its ring are those of one generation.
struct Connection : Lane {
  enum class State : uint8_t {
    kIdle,
    kWanted,  // Queued, or pausing between attempts.
    kConnecting,
    kOpen,
    kDraining,  // No new posts. The QP goes once those in flight have finished.
    kBroken,    // The same, with the QP in ERR.
  };

  // Posts wait until the caller has taken every verdict, which keeps their order.
  bool has_verdicts() const { return !held.empty() || untaken != 0; }
  std::string WithFirstCause(const std::string& cause) const {
    return attempts == 0 || cause == first_cause ? cause : cause + ". At first: " + first_cause;
  }

  Endpoint* endpoint = nullptr;
  const std::string* node = nullptr;
  // Those that have neither failed nor been released, by rank and index.
  std::unordered_multimap<uint64_t, Destination*> destinations;
  // How many of them are not lazy.
  size_t in_use = 0;

  State state = State::kIdle;
  uint64_t generation = 0;
  // Empty while the worker has it.
  verbs::SendQp send_qp;
  verbs::Qpn send_qpn{};
  // The requests that this QP may have in flight.
  RingSize depth;
  std::optional<Grant> grant;
  // The CQ entries that it has been allowed.
  size_t reserved = 0;

  Deadline deadline;
  uint8_t rounds = 0;    // Of the current attempt.
  uint8_t attempts = 0;  // That have failed in a row.
  // Why the first of those failed. The last is often only cut short by the deadline.
  std::string first_cause;
  // Whether to connect again once it has drained.
  bool reconnect = false;
  // The application has been told that it is lost, and not yet that it is repaired.
  bool repairing = false;
  // Why the last attempt failed. Posts report that at least once, and until `retry_at`.
  std::optional<Error> failure;
  bool failure_reported = false;
  Deadline retry_at;

  // Failed requests, until the QP has given up all of them and the first has its verdict.
  std::vector<xrcm_completion> held;
  xrcm_verdict verdict_of_flushed = XRCM_VERDICT_UNKNOWN;
  // The generation whose first failure the daemon is being asked about, or 0.
  uint64_t checking = 0;
  // Verdicts that are ready for the caller.
  size_t untaken = 0;
};

constexpr uint64_t Pack(QueueKey key) { return uint64_t{key.rank} << 32 | key.index; }

}  // namespace xrcm::client

#endif  // CLIENT_LIB_CONNECTION_H_
