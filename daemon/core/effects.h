// What daemon/core asks of the world. Plain values, which any thread may carry.
//
// Whoever runs the core commits a batch's rows in one transaction, and only then carries out its
// effects, in order. So nothing is answered, sent or destroyed on the strength of a row that a
// crash could take back.
#ifndef DAEMON_CORE_EFFECTS_H_
#define DAEMON_CORE_EFFECTS_H_

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "daemon/core/rows.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/admin.pb.h"
#include "xrcm/v1/client.pb.h"
#include "xrcm/v1/peer.pb.h"

namespace xrcm::daemon {

// Verbs work. Jobs may run at once and finish in any order; each gives exactly one JobResult.
namespace job {

struct OpenDomain {  // Gives the Port.
  uint32_t uid = 0;
};
struct CloseDomain {  // Takes every QP with it.
  // If so, the QPs first give back the receive buffers that they hold, which takes longer.
  bool srqs_remain = false;
};
struct RemoteSender {
  std::string node;
  v1::PortAddress address;
  uint32_t qpn = 0;
  uint32_t psn = 0;
  uint8_t min_rnr_timer = 0;
};
struct CreateQp {  // Gives the QP number. With a sender the QP is left in RTR, else in RESET.
  QpId qp;
  std::optional<RemoteSender> sender;
};
struct AbandonQp {  // Its CreateQp fails with ECANCELED, unless that has begun.
  QpId qp;
};
struct ModifyQp {
  QpId qp;
  uint32_t qpn = 0;
  v1::QpAttributes attributes;
  uint32_t mask = 0;
  bool repeated = false;
};
struct QueryQp {  // Gives QpAttributes.
  QpId qp;
};
// Moves it to ERR, lets it give back its receive buffers, and destroys it. An adopted QP stays
// until Rotate. After a failure the QP may still receive.
struct DestroyQp {
  QpId qp;
  uint32_t qpn = 0;
};
struct FindFailedQps {  // Gives those that are in ERR.
  std::vector<QpId> qps;
};
struct Rotate {};
struct ResolvePath {  // Gives the Path.
  std::string node;
  v1::PortAddress remote;
};

// These belong to no domain.
struct InspectRails {};  // Gives ListDevicesReply.
struct OpenProbe {       // Gives the local ProbeEnd.
  uint64_t probe = 0;
};
struct ConnectProbe {  // Gives the outcome in words.
  uint64_t probe = 0;
  v1::ProbeEnd remote;
  std::optional<Time> read_within;  // Set at the end that reads.
};
struct CloseProbe {
  uint64_t probe = 0;
};

}  // namespace job

using JobWork =
    std::variant<job::OpenDomain, job::CloseDomain, job::CreateQp, job::AbandonQp, job::ModifyQp,
                 job::QueryQp, job::DestroyQp, job::FindFailedQps, job::Rotate, job::ResolvePath,
                 job::InspectRails, job::OpenProbe, job::ConnectProbe, job::CloseProbe>;
using JobValue = std::variant<std::monostate, uint32_t, v1::Port, v1::Path, v1::QpAttributes,
                              std::vector<QpId>, v1::ListDevicesReply, v1::ProbeEnd, std::string>;
using JobResult = Result<JobValue>;

namespace effect {

// Ends a call: with its reply message, or with an error.
struct Reply {
  CallId call;
  Result<std::unique_ptr<google::protobuf::MessageLite>> outcome;
};
// These two go to the stream of an Attach call.
struct Attached {
  CallId call;
  v1::Attached attached;
};
struct Notify {
  CallId call;
  v1::Event event;
};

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

struct WatchProcess {
  ClientId client;
  Process process;
};
struct UnwatchProcess {
  ClientId client;
};

struct RunJob {
  JobId id;
  std::string rail;
  DomainId domain;
  JobWork work;
};

struct Log {
  Severity level;
  // Lines of one topic repeat at a limited rate; null is for those that must all appear.
  const char* topic;
  std::string text;
};

struct Count {
  enum What {
    kConnected,
    kRepair,
    kRotation,
    kResolveFailed,
    kConnectFailed,
    kAcceptFailed,
    kPeerFailed
  } what;
  int error = 0;
  Time latency{};
};

}  // namespace effect

using Effect =
    std::variant<effect::Reply, effect::Attached, effect::Notify, effect::Dial, effect::SendRequest,
                 effect::SendReply, effect::CloseStream, effect::WatchProcess,
                 effect::UnwatchProcess, effect::RunJob, effect::Log, effect::Count>;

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
