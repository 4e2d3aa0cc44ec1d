#include "daemon/core/admin/ping_responder.h"

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kMaxServedProbes = 512;

}  // namespace

void PingResponder::OnProbeRequest(const std::string& peer, const v1::ProbeRequest& request) {
  const PingKey ping{peer, request.id()};
  if (!request.has_end()) return CloseProbe(ping);
  if (probes_.contains(ping)) return;
  if (!env_.settings().HasRail(request.rail())) {
    return SendProbeReply(ping, UnknownRail(request.rail(), env_.node_name()));
  }
  if (probes_.size() >= kMaxServedProbes) {
    return SendProbeReply(
        ping, Error{EAGAIN, StrCat(kMaxServedProbes, " pings are under way, the limit")});
  }
  const uint64_t probe = env_.NewId();
  probes_[ping] = {probe, env_.RunAfter(kProbeLifetime, [this, ping] { CloseProbe(ping); })};
  env_.RunJob(request.rail(), {}, job::OpenProbe{probe},
              [this, ping, probe, remote = request.end()](const Result<v1::ProbeEnd>& local) {
                OnProbeOpened(ping, probe, remote, local);
              });
}

void PingResponder::OnProbeOpened(const PingKey& ping, uint64_t probe, const v1::ProbeEnd& remote,
                                  const Result<v1::ProbeEnd>& local) {
  const Probe* wanted = Find(probes_, ping);
  if (!wanted || wanted->id != probe) return env_.RunJob("", {}, job::CloseProbe{probe});
  if (!local.ok()) return SendProbeReply(ping, local);
  env_.RunJob("", {}, job::ServeProbe{probe, remote}, [this, ping, local](const Status& served) {
    SendProbeReply(ping, served.ok() ? local : Result<v1::ProbeEnd>(served.error()));
  });
}

void PingResponder::SendProbeReply(const PingKey& ping, const Result<v1::ProbeEnd>& local) {
  v1::PeerReply message;
  message.mutable_probe()->set_id(ping.second);
  if (local.ok()) {
    *message.mutable_probe()->mutable_end() = *local;
  } else {
    *message.mutable_probe()->mutable_error() = ToProto(local.error());
    CloseProbe(ping);
  }
  links_.SendReply(ping.first, std::move(message));
}

void PingResponder::CloseProbe(const PingKey& ping) {
  const auto probe = probes_.extract(ping);
  if (!probe) return;
  env_.CancelTimer(probe.mapped().expiry);
  env_.RunJob("", {}, job::CloseProbe{probe.mapped().id});
}

}  // namespace xrcm::daemon
