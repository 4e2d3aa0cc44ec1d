// The daemon's messages as plain values, so that only this folder needs protobuf-c.
// client.proto and types.proto say what the fields mean.
#ifndef CLIENT_LIB_RPC_MESSAGES_H_
#define CLIENT_LIB_RPC_MESSAGES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/lib/host/clock.h"
#include "verbs_core/path.h"
#include "verbs_core/transitions.h"
#include "xrcm/xrcm.h"

namespace xrcm::client {

struct QueueKey {
  uint32_t rank = 0;
  uint32_t index = 0;
};

struct QueueName {
  std::string node;
  QueueKey key;
};

// An *incarnation* is the daemon's id for one lifetime of a queue or a domain. An epoch is a
// domain's incarnation, and its count of withdrawn queues at some moment.
struct Epoch {
  uint64_t domain_incarnation = 0;
  uint64_t withdrawals = 0;
};

struct ConnectionId {
  uint32_t endpoint = 0;
  std::string node;
  uint64_t generation = 0;
};

struct IdleConnection {
  ConnectionId id;
  std::chrono::microseconds idle{};
};

struct LocalPort {
  std::string device;
  std::string rail;
  xrcm_port facts{};
};

// What the daemon shows of a client, besides its process.
struct Launch {
  uint32_t job = 0;  // Slurm's number, or 0.
  std::string job_name;
  std::optional<uint32_t> rank;
};

struct Attached {
  uint64_t client_id = 0;
  std::string node;
  std::string node_list;  // The cluster's nodes as a hostlist, or empty.
  LocalPort port;
  verbs::Timers timers;
  std::vector<ConnectionId> connections;
  bool events_missed = false;
  uint32_t counter_slot = 0;
  // When the request left. `connections` may lack those that were granted later.
  Deadline asked_at;
};

struct Reservation {
  uint64_t incarnation = 0;
  std::vector<uint32_t> quarantined;
};

struct Timeouts {
  Deadline deadline;
  // After this long, the daemon answers a batch with what it has. 0 means at the deadline.
  Milliseconds answer_within{0};
};

struct ResolveManner {
  bool must_exist = false;
  bool list_neighbours = false;
};

struct ResolvedQueue {
  uint32_t srqn = 0;
  uint64_t incarnation = 0;
  std::string data;
  Epoch epoch;
  std::vector<uint32_t> neighbours;
};

struct ConnectionRequest {
  ConnectionId id;
  verbs::Qpn send_qpn{};
  bool repair = false;
};

// The daemon's answer to a connect: the receive QP, and the way to it.
struct Grant {
  verbs::RemoteQp receiver;
  verbs::Path path;
  std::string path_description;
  Epoch epoch;
  Deadline received_at;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_MESSAGES_H_
