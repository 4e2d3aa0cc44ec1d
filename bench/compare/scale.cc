// One real daemon does all that its node does in a large job in which every rank talks to every
// rank. It takes the other nodes' receive QPs, gives its own ranks every queue and their
// connections, is killed and takes the job over, and is the last node to end it.
#include <sys/resource.h>

#include <ctime>
#include <thread>

#include "bench/compare/fake_peers.h"
#include "bench/compare/fake_ranks.h"
#include "bench/compare/roles.h"
#include "bench/compare/simulation.h"
#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

// Between resolves, so that they sample the daemon and are no load of their own.
constexpr std::chrono::microseconds kResolveGap{500};
constexpr std::chrono::seconds kIdleResolves{1};

// For the daemon to give back the memory that the waiting requests took.
constexpr std::chrono::milliseconds kAfterBurst{300};

double DaemonBytes(const std::string& field = "RssAnon") {
  const pid_t daemon = FirstNode("status")["daemon_pid"];
  return 1024 * ReadField("/proc/" + std::to_string(daemon) + "/status", field);
}

double DaemonCpuSeconds() {
  clockid_t clock{};
  CheckCode(clock_getcpuclockid(FirstNode("status")["daemon_pid"], &clock), "the daemon's clock");
  timespec used{};
  CheckSystem(clock_gettime(clock, &used), "read the daemon's clock");
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

void AwaitNoReceiveQps() {
  for (const double deadline = Now() + 600; FirstNode("objects")["recv_qps"] != 0;) {
    if (Now() > deadline) throw std::runtime_error("receive QPs have outlived the job");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

double StoreBytes() {
  const std::string state = FirstNode("status")["runtime_dir"].get<std::string>() + "/state";
  double bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(state)) bytes += file.file_size();
  return bytes;
}

// The times of the resolves that a second thread makes during `work`.
template <typename Work>
std::vector<double> ResolvesDuring(Endpoint& endpoint, const Address& address, Work work) {
  std::vector<double> samples;
  std::exception_ptr failure;
  std::jthread resolver([&](const std::stop_token& stop) {
    try {
      do {
        const double start = Now();
        const Destination destination = endpoint.Resolve(address, {.flags = 0}).value();
        samples.push_back(Now() - start);
        endpoint.Release(destination).value();
        std::this_thread::sleep_for(kResolveGap);
      } while (!stop.stop_requested());
    } catch (const BadResult&) {
      failure = std::current_exception();
    }
  });
  work();
  resolver = {};
  if (failure) std::rethrow_exception(failure);
  return samples;
}

void RequireReceiveQps(int expected) {
  const int found = FirstNode("objects")["recv_qps"];
  if (found == expected) return;
  throw std::runtime_error("the device has " + std::to_string(found) + " receive QPs, not " +
                           std::to_string(expected));
}

}  // namespace

Json ScaleRole(Group& group, const Json& task) {
  rlimit descriptors;
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  const int count = task["peers"], ranks = task["ranks_per_node"], qps = count * ranks;
  Member member(group.layout(), {.receives = 1, .message_bytes = 1});
  const Address self = member.queue.Publish(0).value();
  FakePeers peers(count, ranks, task["port"], FirstNode("status")["listen"]);
  const double alone = DaemonBytes();
  const double link_seconds = SecondsFor([&] { peers.Link(); });
  const std::vector<double> idle =
      ResolvesDuring(member.endpoint, self, [] { std::this_thread::sleep_for(kIdleResolves); });

  const double linked = DaemonBytes(), empty_store = StoreBytes();
  // The streams between daemons outlast jobs, so their first opening is left out.
  double cpu_seconds = -DaemonCpuSeconds();
  double connect_seconds = 0;
  const std::vector<double> busy = ResolvesDuring(member.endpoint, self, [&] {
    connect_seconds = SecondsFor([&] { peers.Connect(std::string(member.domain.name())); });
  });
  RequireReceiveQps(qps);
  std::this_thread::sleep_for(kAfterBurst);
  Json result = {{"receive_qps", qps},
                 {"link_seconds", link_seconds},
                 {"bytes_per_peer", (linked - alone) / count},
                 {"connect_seconds", connect_seconds},
                 {"bytes_per_qp", (DaemonBytes() - linked) / qps},
                 {"bytes", DaemonBytes("VmRSS")},
                 {"peak_bytes", DaemonBytes("VmHWM")},
                 {"store_bytes_per_qp", (StoreBytes() - empty_store) / qps},
                 {"idle_p99", Quantile(idle, 0.99)},
                 {"busy_p99", Quantile(busy, 0.99)}};

  FakeRanks locals(FirstNode("status")["socket"], std::string(member.domain.name()), ranks, count);
  result["resolve_seconds"] = SecondsFor([&] { result["resolved_queues"] = locals.ResolveAll(); });
  result["connect_out_seconds"] = SecondsFor([&] { result["connections"] = locals.ConnectAll(); });
  cpu_seconds += DaemonCpuSeconds();
  const double first_peak = DaemonBytes("VmHWM");

  // Until the new daemon has answered a client of the old one.
  result["restart_seconds"] = SecondsFor([&] {
    RunInstalled({"xrcm-sim", "fault", "kill-daemon", "n0"});
    member.endpoint.Resolve(self, {.flags = 0}).value();
  });
  result["relink_seconds"] = SecondsFor([&] { peers.Link(); });
  RequireReceiveQps(qps);
  locals.Resume();

  result["end_seconds"] = SecondsFor([&] {
    peers.EndJob();
    locals.AwaitEndOfPeers();
    locals.Detach();
    AwaitNoReceiveQps();
  });
  result["life_cpu_seconds"] = cpu_seconds + DaemonCpuSeconds();
  result["life_peak_bytes"] = std::max(first_peak, DaemonBytes("VmHWM"));
  return result;
}

}  // namespace xrcm::bench
