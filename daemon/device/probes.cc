#include "daemon/device/probes.h"

#include "absl/strings/str_format.h"
#include "base/try.h"
#include "daemon/device/wire.h"
#include "verbs_core/port.h"
#include "verbs_core/probe.h"
#include "verbs_core/route.h"

namespace xrcm::daemon {

struct Probes::End {
  verbs::RailSpec rail;
  verbs::Port port;
  std::unique_ptr<verbs::Probe> probe;
};

JobResult Probes::Open(const job::OpenProbe& job, const verbs::RailSpec& rail) {
  auto end = std::make_shared<End>(End{rail});
  XRCM_ASSIGN_OR_RETURN(end->port, verbs::ChoosePort(rail));
  XRCM_ASSIGN_OR_RETURN(end->probe, verbs::Probe::Create(end->port));
  const verbs::ProbeOffer offer = end->probe->offer();
  v1::ProbeEnd wire;
  *wire.mutable_address() = ToWire(end->port.address);
  wire.set_qpn(Value(offer.qpn));
  wire.set_psn(Value(offer.psn));
  wire.set_buffer(offer.address);
  wire.set_rkey(offer.rkey);
  const std::lock_guard lock(mutex_);
  ends_[job.probe] = std::move(end);
  return JobValue(std::move(wire));
}

JobResult Probes::Connect(const job::ConnectProbe& job) {
  const auto deadline = std::chrono::steady_clock::now() + job.read_within.value_or(Time());
  std::shared_ptr<End> end;
  {
    const std::lock_guard lock(mutex_);
    if (!ends_.contains(job.probe)) return Error{ECANCELED, "the ping is over"};
    end = ends_[job.probe];
  }
  XRCM_ASSIGN_OR_RETURN(const verbs::PortAddress remote, FromWire(job.remote.address()));
  // Not from the cache: a ping is for finding out how things are now.
  XRCM_ASSIGN_OR_RETURN(const verbs::Path path, verbs::ResolvePath(end->rail, end->port, remote));
  const verbs::ProbeOffer offer{verbs::Qpn{job.remote.qpn()}, verbs::Psn{job.remote.psn()},
                                job.remote.buffer(), job.remote.rkey()};
  if (!job.read_within) {
    XRCM_RETURN_IF_ERROR(end->probe->Serve(path, remote, offer));
    return JobValue();
  }
  XRCM_ASSIGN_OR_RETURN(const auto round_trip, end->probe->Run(path, remote, offer, deadline));
  return JobValue(absl::StrFormat("%s, MTU %d: an RDMA read took %.1f us",
                                  verbs::DescribeEnds(end->port, remote), verbs::MtuBytes(path.mtu),
                                  std::chrono::duration<double, std::micro>(round_trip).count()));
}

JobResult Probes::Close(const job::CloseProbe& job) {
  std::unique_lock lock(mutex_);
  const auto ended = ends_.extract(job.probe);
  lock.unlock();
  return JobValue();
}

}  // namespace xrcm::daemon
