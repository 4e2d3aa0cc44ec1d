// `xrcctl peer ping`: a round trip on the control network, then one over the fabric.
#include <algorithm>

#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

constexpr int kMaxPingsPerUser = 8;
constexpr size_t kMaxServedProbes = 512;
constexpr uint32_t kDefaultPingMs = 10'000;
// For a probe whose other end never says that it is over.
constexpr Time kProbeLifetime = std::chrono::seconds(60);
// So that the device's own account of a silent fabric beats the ping's bare timeout.
constexpr Time kTimeToReport = std::chrono::milliseconds(100);

void RecordStep(const Node& node, Ping& ping, bool ok, const std::string& detail) {
  static constexpr const char* kNames[] = {"control", "local qp", "remote qp", "fabric"};
  v1::Check& check = *ping.reply.add_steps();
  check.set_name(kNames[ping.step]);
  check.set_ok(ok);
  check.set_detail(detail);
  check.set_elapsed_us((node.now - std::exchange(ping.step_started, node.now)).count());
}

void NextStep(const Node& node, Ping& ping, Ping::Step next, const std::string& detail) {
  RecordStep(node, ping, true, detail);
  ping.step = next;
}

v1::PeerRequest ProbeMessage(uint64_t id, const Ping& ping) {
  v1::PeerRequest message;
  message.mutable_probe()->set_id(id);
  message.mutable_probe()->set_rail(ping.rail);
  return message;
}

// WhySilent, without its advice to ping.
std::string WhyNoAnswer(const Node& node, const std::string& peer) {
  const Outbound& out = node.links.at(peer).out;
  const std::string* address = Find(node.settings.peers, peer);
  const bool failed = out.phase != Outbound::kUp && !out.last_error.empty();
  return StrCat("xrcmd on ", peer, address ? StrCat(" (", *address, ")") : "",
                failed ? StrCat(" cannot be reached: ", out.last_error) : " has not answered",
                "; check that it runs, and what it logs");
}

bool Answered(const Ping& ping) { return ping.call.id == CallId{}; }

void AnswerPing(Node& node, Ping& ping, bool ok, const std::string& detail) {
  if (Answered(ping)) return;
  node.Cancel(ping.timeout);
  RecordStep(node, ping, ok, detail);
  node.Reply(std::exchange(ping.call.id, {}), std::move(ping.reply));
}

void EndPing(Node& node, uint64_t id, bool ok, const std::string& detail) {
  Ping ping = std::move(node.pings.extract(id).mapped());
  AnswerPing(node, ping, ok, detail);
  if (ping.step >= Ping::kRemoteQp) Send(node, ping.node, ProbeMessage(id, ping));
  if (ping.step >= Ping::kLocalQp) node.Run(ping.rail, {}, job::CloseProbe{id}, {});
}

// While the device works for a ping, only the end of that job may end it. Otherwise pings that give
// up quickly would pile jobs up past their user's limit.
bool WaitsForPeer(const Ping& ping) {
  return ping.step == Ping::kControl || ping.step == Ping::kRemoteQp;
}

void LocalEndOpened(Node& node, uint64_t id, const JobResult& result) {
  Ping& ping = node.pings.at(id);
  if (!result.ok()) return EndPing(node, id, false, result.error().message);
  if (Answered(ping)) return EndPing(node, id, false, "");
  const auto& end = std::get<v1::ProbeEnd>(*result);
  NextStep(node, ping, Ping::kRemoteQp, StrCat("QP ", end.qpn(), " on ", node.settings.node));
  v1::PeerRequest message = ProbeMessage(id, ping);
  *message.mutable_probe()->mutable_end() = end;
  Send(node, ping.node, std::move(message));
}

void PingTimedOut(Node& node, uint64_t id) {
  Ping& ping = node.pings.at(id);
  const std::string late = StrCat("timed out after ", Describe(node.now - ping.step_started));
  if (!WaitsForPeer(ping)) return AnswerPing(node, ping, false, late);
  EndPing(node, id, false, StrCat(late, ": ", WhyNoAnswer(node, ping.node)));
}

using ProbeKey = std::pair<std::string, uint64_t>;

void StopServing(Node& node, const ProbeKey& key) {
  const auto served = node.served_probes.extract(key);
  if (!served) return;
  node.Cancel(served.mapped().expiry);
  node.Run("", {}, job::CloseProbe{served.mapped().probe}, {});
}

void AnswerProbe(Node& node, const ProbeKey& key, const Result<v1::ProbeEnd>& end) {
  v1::PeerReply message;
  message.mutable_probe()->set_id(key.second);
  if (end.ok()) {
    *message.mutable_probe()->mutable_end() = *end;
  } else {
    *message.mutable_probe()->mutable_error() = ToWire(end.error());
    StopServing(node, key);
  }
  Send(node, key.first, std::move(message));
}

void ServedEndOpened(Node& node, const ProbeKey& key, uint64_t probe, const v1::ProbeEnd& remote,
                     const JobResult& opened) {
  const ServedProbe* served = Find(node.served_probes, key);
  if (!served || served->probe != probe) return node.Run("", {}, job::CloseProbe{probe}, {});
  if (!opened.ok()) return AnswerProbe(node, key, opened.error());
  node.Run("", {}, job::ConnectProbe{probe, remote},
           [key, end = std::get<v1::ProbeEnd>(*opened)](Node& n, const JobResult& result) {
             AnswerProbe(n, key, result.ok() ? Result<v1::ProbeEnd>(end) : result.error());
           });
}

}  // namespace

void Handle(Node& node, const Call& call, const v1::PingPeerRequest& request) {
  const Settings& settings = node.settings;
  const std::string& peer = request.node();
  const std::string rail = request.rail().empty() ? settings.rails.front() : request.rail();
  if (!node.Knows(peer)) return node.Fail(call.id, UnknownNode(peer, settings.node));
  if (std::ranges::count(settings.rails, rail) == 0) {
    return node.Fail(call.id, UnknownRail(rail, settings.node));
  }
  const auto same_user = [&](const auto& at) {
    return at.second.call.caller.uid == call.caller.uid;
  };
  if (std::ranges::count_if(node.pings, same_user) >= kMaxPingsPerUser) {
    return node.Fail(call.id, {EAGAIN, StrCat(User(call.caller.uid), " has ", kMaxPingsPerUser,
                                              " pings under way, which is the limit")});
  }
  v1::Patience patience;
  patience.set_timeout_ms(request.timeout_ms() ? request.timeout_ms() : kDefaultPingMs);
  const Time deadline = DeadlinesOf(node, call, patience).answer;
  const uint64_t id = node.NewId();
  node.pings[id] = {.call = call,
                    .node = peer,
                    .rail = rail,
                    .deadline = deadline,
                    .step_started = node.now,
                    .sync = Sync(node, peer),
                    .timeout = node.At(deadline, [id](Node& n) { PingTimedOut(n, id); })};
}

void ContinuePings(Node& node, const std::string& peer) {
  const Outbound& out = node.links.at(peer).out;
  for (auto at = node.pings.begin(); at != node.pings.end();) {
    const uint64_t id = at->first;
    Ping& ping = at++->second;
    if (ping.node != peer) continue;
    if (out.phase == Outbound::kDown && WaitsForPeer(ping)) {
      EndPing(node, id, false, WhyNoAnswer(node, peer));
    } else if (ping.step == Ping::kControl && out.synced >= ping.sync) {
      NextStep(node, ping, Ping::kLocalQp, StrCat("xrcmd on ", peer, " answers"));
      node.Run(ping.rail, {}, job::OpenProbe{id},
               [id](Node& n, const JobResult& result) { LocalEndOpened(n, id, result); });
    }
  }
}

void ProbeAnswered(Node& node, const std::string& peer, const v1::ProbeReply& reply) {
  const uint64_t id = reply.id();
  Ping* ping = Find(node.pings, id);
  if (!ping || ping->node != peer || ping->step != Ping::kRemoteQp) return;
  if (reply.has_error()) {
    return EndPing(node, id, false, StrCat("on ", peer, ": ", FromWire(reply.error()).message));
  }
  NextStep(node, *ping, Ping::kFabric, StrCat("QP ", reply.end().qpn(), " on ", peer));
  const Time within = std::min(ping->deadline - node.now - kTimeToReport, kProbeLifetime);
  node.Run(ping->rail, {}, job::ConnectProbe{id, reply.end(), within},
           [id](Node& n, const JobResult& result) {
             EndPing(n, id, result.ok(),
                     result.ok() ? std::get<std::string>(*result) : result.error().message);
           });
}

void ServeProbe(Node& node, const std::string& peer, const v1::ProbeRequest& request) {
  const ProbeKey key{peer, request.id()};
  if (!request.has_end()) return StopServing(node, key);
  if (node.served_probes.contains(key)) return;
  if (std::ranges::count(node.settings.rails, request.rail()) == 0) {
    return AnswerProbe(node, key, UnknownRail(request.rail(), node.settings.node));
  }
  if (node.served_probes.size() >= kMaxServedProbes) {
    return AnswerProbe(node, key,
                       Error{EAGAIN, StrCat(kMaxServedProbes, " pings are under way, the limit")});
  }
  const uint64_t probe = node.NewId();
  node.served_probes[key] = {
      probe, node.At(node.now + kProbeLifetime, [key](Node& n) { StopServing(n, key); })};
  node.Run(request.rail(), {}, job::OpenProbe{probe},
           [key, probe, remote = request.end()](Node& n, const JobResult& result) {
             ServedEndOpened(n, key, probe, remote, result);
           });
}

}  // namespace xrcm::daemon
