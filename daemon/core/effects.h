// Effects: what the core asks its owner, daemon.cc or the simulation, to do. Loop thread only.
//
// The owner commits a batch's rows in one transaction, and only then carries out its effects, in
// order. So a crash can never undo a change that a client, a peer or the device has already seen.
#ifndef DAEMON_CORE_EFFECTS_H_
#define DAEMON_CORE_EFFECTS_H_

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "daemon/core/jobs.h"
#include "daemon/core/rows.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/client.pb.h"
#include "xrcm/v1/peer.pb.h"

namespace xrcm::daemon {

namespace effect {

// Ends a call: with its reply message, or with an error.
struct Reply {
  CallId call;
  Result<std::unique_ptr<google::protobuf::MessageLite>> outcome;
};
// Attached and Notify write to the reply streams of Attach calls.
struct Attached {
  CallId call;
  v1::Attached attached;
};
struct Notify {
  std::vector<CallId> calls;
  v1::Event event;
};

// These four concern the streams between daemons.
struct Dial {
  StreamId stream;
  std::string node;
};
struct SendRequest {
  StreamId stream;
  v1::PeerRequest message;
};
struct SendReply {
  StreamId stream;
  v1::PeerReply message;
};
struct CloseStream {
  StreamId stream;
};

// Asks for Node::OnProcessExited when the client's process ends.
struct WatchProcess {
  ClientId client;
  Process process;
};
struct UnwatchProcess {
  ClientId client;
};

struct RunJob {
  std::string rail;
  DomainId domain;
  AnyJob job;
};

// Asks for the counters of some clients, and the states of their processes.
struct ReadActivity {
  struct Source {
    DomainId domain;
    uint32_t counter_slot;
  };

  uint32_t uid = 0;          // The user whose share of the threads it takes.
  bool sum_by_peer = false;  // Whether to fill in the reply's `peers`.
  // The reply has an entry for each source, in order, with what the core knows of that client.
  std::vector<Source> sources;
  v1::ListActivityReply reply;
  // Gives the completed reply to the core. The rules of Job::done apply.
  std::function<void(v1::ListActivityReply)> done;
};

struct Log {
  Severity level;
  // Lines of one topic are rate-limited. Lines without a topic always appear.
  const char* topic;
  std::string text;
};

// Updates a metric.
struct Count {
  enum What {
    kConnected,
    kRepair,
    kRotation,
    kEviction,
    kQpWait,
    kResolveCall,
    kResolveFailed,
    kConnectFailed,
    kAcceptFailed,
    kPeerFailed
  } what;
  int error = 0;
  Time latency{};
};

}  // namespace effect

using Effect = std::variant<effect::Reply, effect::Attached, effect::Notify, effect::Dial,
                            effect::SendRequest, effect::SendReply, effect::CloseStream,
                            effect::WatchProcess, effect::UnwatchProcess, effect::RunJob,
                            effect::ReadActivity, effect::Log, effect::Count>;

struct Batch {
  std::vector<RowChange> rows;
  std::vector<Effect> effects;
};

// For std::visit with a lambda for each alternative.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_EFFECTS_H_
