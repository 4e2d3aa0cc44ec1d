// The daemon's tables. Node owns them, and only the loop thread touches them.
//
// What grows with the QPs is in B-trees where it can be, to stay under 1 KiB a QP. Any change to
// one invalidates its iterators and pointers.
#ifndef DAEMON_CORE_STATE_H_
#define DAEMON_CORE_STATE_H_

#include <infiniband/verbs.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/client.pb.h"

namespace xrcm::daemon {

class Node;

// When a timer fires, and a serial number.
using TimerId = std::pair<Time, uint64_t>;

// One of another node's endpoints.
struct RemoteEndpoint {
  ClientId client{};
  uint32_t endpoint = 0;
  friend auto operator<=>(const RemoteEndpoint&, const RemoteEndpoint&) = default;
};

// The registration of the remote connection that a receive QP serves.
struct Sender {
  std::string node;
  RemoteEndpoint endpoint;
  uint64_t generation = 0;
  uint32_t psn = 0;
  // What its daemon has been told, to be told again on a new stream.
  bool asked_to_renew = false;
  int lost_because = 0;
};

struct Qp {
  enum Phase { kCreating, kLive, kDestroying } phase = kCreating;
  uint32_t qpn = 0;
  uint32_t peer_qpn = 0;
  ibv_qp_state state = IBV_QPS_RESET;
  bool adopted = false;
  uint64_t withdrawals = 0;  // The domain's count when this QP was asked for.
  Time created{};
  absl::btree_set<ClientId> clients;
  std::optional<Sender> sender;
};

struct Queue {
  ClientId client{};
  v1::Queue entry;  // It has a key once it is published.
  Time created{};
};

// A local endpoint and the node that it connects to. The node comes first, for range scans.
struct ConnectionSlot {
  std::string node;
  uint32_t endpoint = 0;
  friend auto operator<=>(const ConnectionSlot&, const ConnectionSlot&) = default;
};

struct Connection {
  enum Phase { kAsking, kWaitingForDomain, kResolvingPath, kEstablished } phase = kAsking;
  uint64_t row = 0;
  uint64_t generation = 0;
  uint32_t send_qpn = 0;
  bool repair = false;
  Time created{};
  TimerId timeout{};
  std::set<CallId> waiters;

  // From the other node's answer.
  uint32_t receive_qpn = 0;
  uint32_t psn = 0;
  uint64_t remote_domain = 0;
  uint64_t remote_withdrawals = 0;
  std::shared_ptr<const v1::Path> path;
};

// Keeps a late or repeated request from bringing a connection back.
struct EndedConnection {
  uint64_t generation = 0;
  Error reason;
  Time when{};
};

struct Client {
  Process process;
  Time created{};
  uint64_t attach_request_id = 0;
  std::deque<std::pair<uint64_t, uint64_t>> answers;  // By request id, oldest first.

  CallId stream{};
  std::vector<v1::ReceiveQpEvent> kept_events;  // For its next stream.
  bool events_missed = false;

  std::set<QueueId> queues;
  std::set<QpId> qps;
  std::map<ConnectionSlot, Connection> connections;
  std::map<ConnectionSlot, EndedConnection> ended;
  std::deque<ConnectionSlot> ended_order;
};

// This node's copy of one node's queue table for a domain.
struct Directory {
  bool received = false;
  v1::Epoch epoch;
  std::map<QueueKey, v1::Queue> queues;
  std::optional<std::map<QueueKey, v1::Queue>> arriving;  // A whole new table, so far.
  std::set<ClientId> readers;
  std::set<CallId> lookups;
  // For operators: since when it has been waited for, and when a wait last ended unfinished.
  Time awaited_since{};
  Time given_up{};
};

// A Resolve or CheckQueue call that waits.
struct Lookup {
  enum Kind { kWaitFor, kMustExist, kCheck } kind = kWaitFor;
  // What is still open on one node.
  struct Part {
    std::vector<QueueKey> missing;
    uint64_t sync = 0;  // Once this comes back, what is missing does not exist.
  };

  ClientId client{};
  Time created{};
  std::vector<std::string> nodes;
  std::vector<std::pair<uint32_t, QueueKey>> items;  // With an index into `nodes`.
  std::map<std::string, Part> open;
  QueueId checked{};
  bool partial_answer = false;
  TimerId timeout{};
};

// A Connect call that waits.
struct ConnectCall {
  ClientId client{};
  std::vector<v1::ConnectionId> ids;
  v1::ConnectReply reply;  // Holds the errors of items that were refused at once.
  size_t unfinished = 0;
  bool partial_answer = false;
  TimerId timeout{};
};

struct PendingAttach {
  Call call;
  uint64_t request_id = 0;
};

struct Domain {
  DomainId id{};
  DomainKey key;
  bool open = false;  // Until the device has it, attaches wait in `pending`.
  std::vector<PendingAttach> pending;
  v1::Port port;
  Time created{};

  std::map<ClientId, Client> clients;
  size_t connection_count = 0;

  std::map<QueueId, Queue> queues;
  std::map<uint32_t, QueueId> queue_by_srqn;
  std::map<QueueKey, QueueId> queue_by_key;
  uint32_t assigned_ranks = 0;
  uint64_t withdrawals = 0;
  std::map<uint64_t, uint32_t> quarantine;  // SRQ numbers, by the withdrawal that freed them.

  std::map<QpId, Qp> qps;
  absl::btree_map<uint32_t, QpId> live_qp_by_number;
  // What is to happen once a released QP has stopped for good.
  std::multimap<QpId, std::function<void(Node&)>> after_release;
  uint64_t last_qp = 0;
  size_t adopted_qps = 0;
  QpId poll_cursor{};
  bool rotation_due = false;

  std::map<std::string, Directory> directories;
  std::map<CallId, Lookup> lookups;
  std::map<CallId, ConnectCall> connect_calls;
  struct KnownPath {
    std::string remote;  // The serialised address that it leads to.
    std::shared_ptr<const v1::Path> path;
  };
  std::map<std::string, KnownPath> paths;

  // For the record at its end; since the daemon started.
  struct Totals {
    uint64_t clients = 0, queues = 0, qps = 0, connections = 0, repairs = 0, failures = 0;
  } totals;
};

// The stream that this node dials to another, which carries its senders' requests.
struct Outbound {
  // Also while it dials again after a failure.
  bool down() const { return phase == kDown || (phase == kDialling && failures > 0); }

  enum Phase { kIdle, kDialling, kUp, kDown } phase = kIdle;
  StreamId stream{};
  Time since{};
  TimerId timer{};
  uint32_t failures = 0;
  std::string last_error;
  uint64_t incarnation = 0;
  std::string version;
  uint64_t last_sync = 0;
  uint64_t synced = 0;
};

struct QpRef {
  DomainId domain{};
  QpId qp{};
};

// The stream that another node dials to this one, and the receive QPs, which outlast it.
struct Inbound {
  StreamId stream{};
  bool reconciled = false;
  std::set<RemoteEndpoint> in_snapshot;
  std::map<uint64_t, DomainKey> watches;
  absl::btree_map<RemoteEndpoint, QpRef> served;
};

struct Link {
  Outbound out;
  Inbound in;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_STATE_H_
