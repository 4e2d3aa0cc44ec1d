#include "daemon/device/probes.h"

#include "absl/strings/str_format.h"
#include "base/try.h"
#include "daemon/device/verbs_convert.h"
#include "verbs_core/port.h"
#include "verbs_core/probe.h"
#include "verbs_core/route.h"

namespace xrcm::daemon {

struct Probes::LocalEnd {
  verbs::RailSpec rail;
  verbs::Port port;
  std::unique_ptr<verbs::Probe> probe;
};

// A probe, and what it needs to connect to the other end.
struct Probes::Pairing {
  std::shared_ptr<LocalEnd> local;
  verbs::PortAddress remote;
  verbs::Path path;
  verbs::ProbeOffer offer;
};

Result<v1::ProbeEnd> Probes::OpenProbe(const job::OpenProbe& job, const verbs::RailSpec& rail) {
  auto end = std::make_shared<LocalEnd>(LocalEnd{rail});
  XRCM_ASSIGN_OR_RETURN(end->port, verbs::ChoosePort(rail));
  XRCM_ASSIGN_OR_RETURN(end->probe, verbs::Probe::Create(end->port));
  const verbs::ProbeOffer offer = end->probe->offer();
  v1::ProbeEnd message;
  *message.mutable_address() = ToProto(end->port.address);
  message.set_qpn(Value(offer.qpn));
  message.set_psn(Value(offer.psn));
  message.set_buffer(offer.address);
  message.set_rkey(offer.rkey);
  const std::lock_guard lock(mutex_);
  ends_[job.probe] = std::move(end);
  return message;
}

Result<Probes::Pairing> Probes::PairWith(uint64_t probe, const v1::ProbeEnd& remote) {
  Pairing pair{.offer = {verbs::Qpn{remote.qpn()}, verbs::Psn{remote.psn()}, remote.buffer(),
                         remote.rkey()}};
  {
    const std::lock_guard lock(mutex_);
    if (!ends_.contains(probe)) return Error{ECANCELED, "the ping is over"};
    pair.local = ends_[probe];
  }
  XRCM_ASSIGN_OR_RETURN(pair.remote, FromProto(remote.address()));
  // This bypasses the RouteCache, because a ping is for finding out how things are now.
  XRCM_ASSIGN_OR_RETURN(pair.path,
                        verbs::ResolvePath(pair.local->rail, pair.local->port, pair.remote));
  return pair;
}

Status Probes::ServeProbe(const job::ServeProbe& job) {
  XRCM_ASSIGN_OR_RETURN(const Pairing pair, PairWith(job.probe, job.remote));
  return pair.local->probe->Serve(pair.path, pair.remote, pair.offer);
}

Result<std::string> Probes::RunProbe(const job::RunProbe& job) {
  const auto deadline = std::chrono::steady_clock::now() + job.timeout;
  XRCM_ASSIGN_OR_RETURN(const Pairing pair, PairWith(job.probe, job.remote));
  XRCM_ASSIGN_OR_RETURN(const auto round_trip,
                        pair.local->probe->Run(pair.path, pair.remote, pair.offer, deadline));
  return absl::StrFormat("%s, MTU %d: an RDMA read took %.1f us",
                         verbs::DescribeEnds(pair.local->port, pair.remote),
                         verbs::MtuBytes(pair.path.mtu),
                         std::chrono::duration<double, std::micro>(round_trip).count());
}

void Probes::CloseProbe(const job::CloseProbe& job) {
  std::unique_lock lock(mutex_);
  // The QP is destroyed with `closed`, after the lock has been released.
  const auto closed = ends_.extract(job.probe);
  lock.unlock();
}

}  // namespace xrcm::daemon
