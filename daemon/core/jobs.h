// The verbs work that the core asks for. One piece of it is a job, which has nothing to do with an
// MPI job. A job is a plain value, and names the type of its result as `Value`. daemon/device runs
// jobs concurrently, so they may finish in any order.
#ifndef DAEMON_CORE_JOBS_H_
#define DAEMON_CORE_JOBS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/admin.pb.h"
#include "xrcm/v1/peer.pb.h"

namespace xrcm::daemon {

namespace job {

struct OpenDomain {
  using Value = v1::Port;
  uint32_t uid = 0;
};

// Destroys all the domain's QPs too.
struct CloseDomain {
  using Value = void;
  // Whether clients still have SRQs in the domain. If so, the QPs are flushed first, so that the
  // SRQs get their receive buffers back.
  bool srqs_remain = false;
};

// The send QP on another node that a new receive QP is connected to.
struct PeerQp {
  std::string node;
  v1::PortAddress address;
  uint32_t qpn = 0;
  uint32_t psn = 0;
  uint8_t min_rnr_timer = 0;
  bool repair = false;  // The connection replaces one that broke, so its route may be outdated.
};

// Leaves the QP in RTR if it has a peer, and otherwise in RESET.
struct CreateQp {
  using Value = uint32_t;  // The QP number.
  QpId qp;
  std::optional<PeerQp> peer;
  bool take_spare = false;  // Only with a peer.
};

// Creates a receive QP in INIT, for a later CreateQp to take.
struct CreateSpareQp {
  using Value = void;
};

struct DestroySpareQps {
  using Value = void;
};

// Makes the QP's CreateQp job fail with ECANCELED, unless that job has already started.
struct AbandonQp {
  using Value = void;
  QpId qp;
};

struct ModifyQp {
  using Value = void;
  QpId qp;
  uint32_t qpn = 0;
  v1::QpAttributes attributes;
  uint32_t mask = 0;
  // The client is retrying, so a QP that is already in the requested state is no error.
  bool repeated = false;
};

struct QueryQp {
  using Value = v1::QpAttributes;
  QpId qp;
};

// Moves the QP to ERR, waits for its flush, and destroys it. An adopted QP cannot be destroyed, and
// stays on the device until the next Rotate. If the job fails, the QP may still be receiving.
struct DestroyQp {
  using Value = void;
  QpId qp;
  uint32_t qpn = 0;
};

struct FindFailedQps {
  using Value = std::vector<QpId>;  // Those of `qps` that are in ERR.
  std::vector<QpId> qps;
};

// Frees the adopted QPs that have been released: it opens the other adopted QPs in a new verbs
// context, and closes the old one.
struct Rotate {
  using Value = void;
};

struct ResolvePath {
  using Value = std::shared_ptr<const v1::Path>;  // All connections to one node share it.
  std::string node;
  v1::PortAddress remote;
  bool repair = false;  // As in PeerQp.
};

// The jobs below belong to no domain. A probe is one end of the short-lived RC connection with
// which `xrcctl peer ping` tests the fabric.

struct InspectRails {
  using Value = v1::ListDevicesReply;
};

struct OpenProbe {
  using Value = v1::ProbeEnd;  // What the other node needs in order to connect to it.
  uint64_t probe = 0;
};

// Connects the probe, so that the pinging node can read from it.
struct ServeProbe {
  using Value = void;
  uint64_t probe = 0;
  v1::ProbeEnd remote;
};

// Connects the probe, and times an RDMA read from the other end.
struct RunProbe {
  using Value = std::string;  // The outcome, in words for the operator.
  uint64_t probe = 0;
  v1::ProbeEnd remote;
  Time timeout{};
};

struct CloseProbe {
  using Value = void;
  uint64_t probe = 0;
};

}  // namespace job

template <typename Work>
using JobResult = Result<typename Work::Value>;

template <typename Work>
using JobCallback = std::function<void(const JobResult<Work>&)>;

template <typename Work>
struct Job {
  Work work;
  // Gives the result to the core. Call it exactly once, on the loop thread. Worker threads may copy
  // and destroy it, so it must capture nothing whose destructor touches the core.
  JobCallback<Work> done;
};

using AnyJob = std::variant<Job<job::OpenDomain>, Job<job::CloseDomain>, Job<job::CreateQp>,
                            Job<job::CreateSpareQp>, Job<job::DestroySpareQps>, Job<job::AbandonQp>,
                            Job<job::ModifyQp>, Job<job::QueryQp>, Job<job::DestroyQp>,
                            Job<job::FindFailedQps>, Job<job::Rotate>, Job<job::ResolvePath>,
                            Job<job::InspectRails>, Job<job::OpenProbe>, Job<job::ServeProbe>,
                            Job<job::RunProbe>, Job<job::CloseProbe>>;

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_JOBS_H_
