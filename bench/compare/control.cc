// A resolve and a connect, each beside the least that gRPC and the device take for such work.
#include <csignal>

#include "absl/synchronization/mutex.h"
#include "bench/compare/echo.h"
#include "bench/compare/raw.h"
#include "bench/compare/roles.h"
#include "bench/compare/simulation.h"
#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

constexpr int kCallsPerRound = 40;
constexpr int kConnectsPerRound = 12;
constexpr int kCachedResolves = 1000;
// Destroying an endpoint waits for nobody, so the daemons get this long to catch up.
constexpr std::chrono::milliseconds kSettle{15};
constexpr ResolveOptions kWithoutConnecting = {.flags = 0};

template <typename Sample>
double MedianOf(int count, Sample sample) {
  std::vector<double> samples(count);
  std::ranges::generate(samples, sample);
  return Median(samples);
}

double TimeResolve(Endpoint& endpoint, const Address& address) {
  Destination destination;
  const double seconds =
      SecondsFor([&] { destination = endpoint.Resolve(address, kWithoutConnecting).value(); });
  // The last release forgets it, so the next resolve asks the daemon again.
  endpoint.Release(destination).value();
  return seconds;
}

// With the daemon stopped, so a resolve that asked it anything would fail.
double TimeCachedResolve(Endpoint& endpoint, const Address& address) {
  endpoint.Resolve(address, kWithoutConnecting).value();
  const pid_t daemon = FirstNode("status")["daemon_pid"];
  CheckSystem(kill(daemon, SIGSTOP), "stop the daemon");
  const double seconds = MedianOf(kCachedResolves, [&] { return TimeResolve(endpoint, address); });
  CheckSystem(kill(daemon, SIGCONT), "continue the daemon");
  return seconds;
}

double TimeConnects(Member& member) {
  std::vector<Endpoint> endpoints;
  return MedianOf(kConnectsPerRound, [&] {
    Endpoint& endpoint =
        endpoints.emplace_back(member.domain.CreateEndpoint({.cq_entries = kSendDepth}).value());
    const Destination peer = endpoint.Resolve(member.AddressOf(1), kWithoutConnecting).value();
    return SecondsFor([&] { endpoint.Connect({&peer, 1}).value(); });
  });
}

double TimeFloors(const RawRank& raw, EchoClient& local, EchoClient& remote) {
  std::vector<verbs::SendQp> senders;
  std::vector<verbs::ReceiveQp> receivers;
  const verbs::Path path = raw.PathTo(raw.port.address);
  return MedianOf(kConnectsPerRound, [&] {
    return SecondsFor([&] {
      verbs::SendQp& sender = senders.emplace_back(raw.NewSendQp());
      local.Call();
      remote.Call();
      verbs::ReceiveQp& receiver = receivers.emplace_back(raw.NewReceiveQp());
      Accept(receiver, path, {sender.qpn()});
      Dial(sender, path, {receiver.qpn()});
    });
  });
}

}  // namespace

Json ControlRole(Group& group, const Json& task) {
  Member member(group.layout(), {.receives = 1, .message_bytes = 1});
  const Address self = member.queue.Publish(group.rank()).value();
  const std::string socket = ClusterPath("echo.sock");
  if (group.rank() == 1) {
    // As the daemon does. Neither side's client can, since the library is a guest in its process.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    const EchoServer server(socket, self.node);
    group.Gather(server.tls_port());
    group.Barrier();
    return {};
  }

  const std::string tls_address = "127.0.0.1:" + std::to_string(group.Gather(0)[1]);
  EchoClient local(LocalChannel(socket));
  // It never reaches the daemon's loop, so it shows what gRPC's callback server costs by itself.
  EchoClient health(LocalChannel(FirstNode("status")["socket"]), "/grpc.health.v1.Health/Check");
  EchoClient remote(TlsChannel(tls_address, self.node, group.layout().NodeOf(1)));
  const RawRank raw(ClusterPath("floor.xrcd"), 1, kSendDepth);
  Json result;
  // The first round opens the link between the daemons, which outlasts jobs, and is not counted.
  for (int round = -1; round < task["rounds"]; ++round) {
    if (round == 0) result.clear();
    result["resolve"].push_back(
        MedianOf(kCallsPerRound, [&] { return TimeResolve(member.endpoint, self); }));
    result["empty_call"].push_back(
        MedianOf(kCallsPerRound, [&] { return SecondsFor([&] { local.Call(); }); }));
    result["health_check"].push_back(
        MedianOf(kCallsPerRound, [&] { return SecondsFor([&] { health.Call(); }); }));
    result["connect"].push_back(TimeConnects(member));
    std::this_thread::sleep_for(kSettle);
    result["floor"].push_back(TimeFloors(raw, local, remote));
  }
  result["cached_resolve"] = TimeCachedResolve(member.endpoint, self);
  group.Barrier();
  return result;
}

}  // namespace xrcm::bench
