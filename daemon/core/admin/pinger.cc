#include "daemon/core/admin/pinger.h"

#include <algorithm>
#include <utility>

#include "daemon/core/admin/ping_responder.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {
namespace {

constexpr int kMaxPingsPerUser = 8;
constexpr uint32_t kDefaultPingMs = 10'000;
// The RDMA read gives up this long before the ping does, so that the operator gets the device's
// error and not a bare timeout.
constexpr Time kTimeToReport = std::chrono::milliseconds(100);

}  // namespace

void Pinger::PingPeer(const Call& call, const v1::PingPeerRequest& request) {
  const Settings& settings = env_.settings();
  const std::string& peer = request.node();
  const std::string rail = request.rail().empty() ? settings.rails.front() : request.rail();
  if (!settings.HasNode(peer)) return env_.Fail(call.id, UnknownNode(peer, settings.node));
  if (!settings.HasRail(rail)) return env_.Fail(call.id, UnknownRail(rail, settings.node));
  const auto same_user = [&](const auto& at) {
    return at.second.call.caller.uid == call.caller.uid;
  };
  if (std::ranges::count_if(pings_, same_user) >= kMaxPingsPerUser) {
    return env_.Fail(call.id, {EAGAIN, StrCat(User(call.caller.uid), " has ", kMaxPingsPerUser,
                                              " pings under way, which is the limit")});
  }
  const Time deadline =
      env_.DeadlinesOf(call, request.timeout_ms() ? request.timeout_ms() : kDefaultPingMs).answer;
  const uint64_t id = env_.NewId();
  pings_[id] = {.call = call,
                .node = peer,
                .rail = rail,
                .deadline = deadline,
                .step_started = env_.now(),
                .sync = links_.RequestSync(peer),
                .timeout = env_.RunAt(deadline, [this, id] { OnTimeout(id); })};
}

void Pinger::AdvancePings(const std::string& peer) {
  const PeerLink& link = links_.at(peer);
  for (auto at = pings_.begin(); at != pings_.end();) {
    const uint64_t id = at->first;
    Ping& ping = at++->second;
    if (ping.node != peer) continue;
    if (link.phase == PeerLink::kDown && ping.waits_for_peer()) {
      EndPing(id, false, ExplainNoAnswer(peer));
    } else if (ping.step == Ping::kControl && link.synced >= ping.sync) {
      PassStep(ping, StrCat("xrcmd on ", peer, " answers"));
      env_.RunJob(ping.rail, {}, job::OpenProbe{id},
                  [this, id](const Result<v1::ProbeEnd>& end) { OnProbeOpened(id, end); });
    }
  }
}

void Pinger::OnProbeOpened(uint64_t id, const Result<v1::ProbeEnd>& end) {
  Ping& ping = pings_.at(id);
  if (!end.ok()) return EndPing(id, false, end.error().message);
  if (ping.answered()) return EndPing(id, false, "");
  PassStep(ping, StrCat("QP ", end->qpn(), " on ", env_.node_name()));
  SendProbeRequest(id, ping, &*end);
}

void Pinger::OnProbeReply(const std::string& peer, const v1::ProbeReply& reply) {
  const uint64_t id = reply.id();
  Ping* ping = Find(pings_, id);
  if (!ping || ping->node != peer || ping->step != Ping::kRemoteQp) return;
  if (reply.has_error()) {
    return EndPing(id, false, StrCat("on ", peer, ": ", FromProto(reply.error()).message));
  }
  PassStep(*ping, StrCat("QP ", reply.end().qpn(), " on ", peer));
  const Time timeout =
      std::min(ping->deadline - env_.now() - kTimeToReport, PingResponder::kProbeLifetime);
  env_.RunJob(ping->rail, {}, job::RunProbe{id, reply.end(), timeout},
              [this, id](const Result<std::string>& outcome) {
                EndPing(id, outcome.ok(), outcome.ok() ? *outcome : outcome.error().message);
              });
}

void Pinger::OnTimeout(uint64_t id) {
  Ping& ping = pings_.at(id);
  const std::string late = StrCat("timed out after ", Describe(env_.now() - ping.step_started));
  // A ping whose job is still running keeps counting against its user's limit until the job ends.
  // Otherwise pings with short timeouts could pile up any number of jobs.
  if (!ping.waits_for_peer()) return AnswerPing(ping, false, late);
  EndPing(id, false, StrCat(late, ": ", ExplainNoAnswer(ping.node)));
}

void Pinger::RecordStep(Ping& ping, bool ok, const std::string& detail) {
  static constexpr const char* kNames[] = {"control", "local qp", "remote qp", "fabric"};
  v1::Check& check = *ping.reply.add_steps();
  check.set_name(kNames[ping.step]);
  check.set_ok(ok);
  check.set_detail(detail);
  check.set_elapsed_us((env_.now() - std::exchange(ping.step_started, env_.now())).count());
}

// The only place where a ping moves to its next step.
void Pinger::PassStep(Ping& ping, const std::string& detail) {
  RecordStep(ping, true, detail);
  ping.step = static_cast<Ping::Step>(ping.step + 1);
}

void Pinger::AnswerPing(Ping& ping, bool ok, const std::string& detail) {
  if (ping.answered()) return;
  env_.CancelTimer(ping.timeout);
  RecordStep(ping, ok, detail);
  env_.Reply(std::exchange(ping.call.id, {}), std::move(ping.reply));
}

void Pinger::EndPing(uint64_t id, bool ok, const std::string& detail) {
  Ping ping = std::move(pings_.extract(id).mapped());
  AnswerPing(ping, ok, detail);
  if (ping.step >= Ping::kRemoteQp) SendProbeRequest(id, ping, nullptr);
  if (ping.step >= Ping::kLocalQp) env_.RunJob(ping.rail, {}, job::CloseProbe{id});
}

void Pinger::SendProbeRequest(uint64_t id, const Ping& ping, const v1::ProbeEnd* end) {
  v1::PeerRequest message;
  message.mutable_probe()->set_id(id);
  message.mutable_probe()->set_rail(ping.rail);
  if (end) *message.mutable_probe()->mutable_end() = *end;
  links_.SendRequest(ping.node, std::move(message));
}

// Like PeerLinks::ExplainSilence, but without its advice to try a ping.
std::string Pinger::ExplainNoAnswer(const std::string& peer) const {
  const PeerLink& link = links_.at(peer);
  const std::string* address = Find(env_.settings().peers, peer);
  const bool failed = !link.up() && !link.last_error.empty();
  return StrCat("xrcmd on ", peer, address ? StrCat(" (", *address, ")") : "",
                failed ? StrCat(" cannot be reached: ", link.last_error) : " has not answered",
                "; check that it runs, and what it logs");
}

}  // namespace xrcm::daemon
