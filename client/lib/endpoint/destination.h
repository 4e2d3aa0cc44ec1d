// A remote queue as one endpoint knows it. Its DestinationTable owns it. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_DESTINATION_H_
#define CLIENT_LIB_ENDPOINT_DESTINATION_H_

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "client/lib/endpoint/ring.h"
#include "client/lib/host/fork.h"
#include "client/lib/rpc/messages.h"

struct xrcm_destination {};

namespace xrcm::client {

class Connection;

// The part of a connection that the fast path of a post reads.
struct PostTarget {
  Ring ring;
  ibv_qp* qp = nullptr;
  // The flag of the endpoint's mailbox.
  const ForkFlag* raised = nullptr;
  ibv_send_wr* ignored_bad_wr = nullptr;
};

// A closed destination points here. Its ring never has room, so one test in a post covers both a
// full ring and a destination that is not ready.
[[gnu::visibility("hidden")]] inline constinit PostTarget g_closed_target;

class Destination : public xrcm_destination {
 public:
  enum class Phase : uint8_t {
    kLazy,       // Nothing is asked until the first post.
    kResolving,  // For the first time, or again for a newer epoch.
    kResolved,
    kFailed,  // For good.
  };

  Destination(Connection& connection, QueueKey key, bool must_exist)
      : connection(&connection), key(key), must_exist(must_exist) {}

  Phase phase() const { return phase_; }
  // The one place where the phase changes. It keeps the connection's count of users.
  void Enter(Phase phase);

  // Whether its queue has ever been found.
  bool known() const { return incarnation != 0; }
  // Whether posts may go to the device.
  bool open() const { return target != &g_closed_target; }
  void Close() { target = &g_closed_target; }

  xrcm_state PublicState() const;
  // Null unless it is unreachable or has failed.
  const Error* CurrentError() const;
  xrcm_in_flight QueryInFlight() const;
  // For messages: rank 42 on "n7".
  std::string Name() const;

  // Its connection while it is open.
  PostTarget* target = &g_closed_target;
  uint32_t srqn = 0;

  uint32_t references = 1;
  Connection* const connection;
  const QueueKey key;
  const bool must_exist;
  void* user_data = nullptr;
  std::list<Destination>::iterator position;
  // It has been open, so completions may point to it.
  bool was_open = false;

  // The resolve that is under way.
  struct {
    // A queued or running request points to the destination, which must not be freed.
    bool pending = false;
    bool lists_neighbours = false;
    // How often the daemon has answered that it has no answer yet.
    uint8_t rounds = 0;
    uint32_t timeout_ms = 0;
    Deadline deadline;
    // The connection's generation if that was open when the request left, or else 0.
    uint64_t open_generation = 0;
  } resolve;

  uint64_t incarnation = 0;
  Epoch epoch;
  std::string data;
  std::vector<uint32_t> neighbours;
  // With kFailed, why. With kResolved, why its epoch could not be refreshed.
  std::shared_ptr<const Error> error;

 private:
  Phase phase_ = Phase::kLazy;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_DESTINATION_H_
