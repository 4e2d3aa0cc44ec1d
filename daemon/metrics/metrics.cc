#include "daemon/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <cerrno>
#include <mutex>

#include "base/try.h"
#include "daemon/metrics/http_server.h"

namespace xrcm::daemon {
namespace {

using prometheus::Registry;
using std::chrono::system_clock;

const char* Label(Metrics::Operation operation) {
  using enum Metrics::Operation;
  switch (operation) {
    case kAttach:
      return "attach";
    case kReceiveQp:
      return "receive_qp";
    case kPublish:
      return "publish";
    case kResolve:
      return "resolve";
    case kConnect:
      return "connect";
    case kAccept:
      return "accept";
    case kPeer:
      return "peer";
    case kReload:
      return "reload";
  }
  return "other";
}

constexpr std::pair<int, const char*> kReasons[] = {{ETIMEDOUT, "timeout"},
                                                    {EDQUOT, "quota"},
                                                    {ENOMEM, "resources"},
                                                    {ENOSPC, "resources"},
                                                    {EMFILE, "resources"},
                                                    {ENFILE, "resources"},
                                                    {EHOSTUNREACH, "unreachable"},
                                                    {ENETUNREACH, "unreachable"},
                                                    {ECONNREFUSED, "unreachable"},
                                                    {ECONNRESET, "unreachable"},
                                                    {ENETDOWN, "device"},
                                                    {ENODEV, "device"},
                                                    {ENOSYS, "device"},
                                                    {EIO, "device"},
                                                    {EACCES, "denied"},
                                                    {EPERM, "denied"},
                                                    {EINVAL, "invalid"},
                                                    {E2BIG, "invalid"},
                                                    {EMSGSIZE, "invalid"},
                                                    {ENAMETOOLONG, "invalid"},
                                                    {ENOENT, "not_found"},
                                                    {ENXIO, "not_found"},
                                                    {EEXIST, "exists"},
                                                    {EBUSY, "draining"}};

const char* Reason(int error) {
  for (const auto& [code, reason] : kReasons) {
    if (code == error) return reason;
  }
  return "other";
}

double Seconds(std::chrono::nanoseconds time) {
  return std::chrono::duration<double>(time).count();
}

auto& Counters(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& Gauges(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

void AddPortMetrics(const MetricsSnapshot::Rail& rail, Registry& registry) {
  constexpr double kBytesPerMegabit = 1e6 / 8;
  if (rail.rate_mbps != 0) {
    Gauges(registry, "xrcm_port_rate_bytes_per_second", "The rate of the rail's link.")
        .Add({{"rail", rail.name}})
        .Set(static_cast<double>(rail.rate_mbps) * kBytesPerMegabit);
  }
  for (const auto& [name, count] : rail.port_errors) {
    Counters(registry, "xrcm_port_errors_total", "The error counters of the rail's port.")
        .Add({{"rail", rail.name}, {"counter", name}})
        .Increment(static_cast<double>(count));
  }
}

void AddGauges(const MetricsSnapshot& now, Registry& registry) {
  const auto gauge = [&](const char* name, const char* help, uint64_t value,
                         const prometheus::Labels& labels = {}) {
    Gauges(registry, name, help).Add(labels).Set(static_cast<double>(value));
  };
  for (const MetricsSnapshot::Rail& rail : now.rails) {
    const prometheus::Labels labels = {{"rail", rail.name}};
    gauge("xrcm_rail_up", "1 if the rail's port is active and can do XRC.", rail.up, labels);
    gauge("xrcm_receive_qps", "Receive QPs that the daemon holds.", rail.receive_qps, labels);
    gauge("xrcm_device_max_qps", "QPs that the rail's device says it can hold, for all users.",
          rail.max_qps, labels);
    AddPortMetrics(rail, registry);
  }
  gauge("xrcm_adopted_qps", "Receive QPs made before the last restart.", now.adopted_qps);
  gauge("xrcm_domains", "Open domains.", now.domains);
  gauge("xrcm_clients", "Clients of all domains.", now.clients);
  gauge("xrcm_queues", "Queues published on this node.", now.queues);
  gauge("xrcm_connections", "Connections with an end on this node.", now.connections);
  gauge("xrcm_waiting_requests", "Requests that wait for a domain, a queue or a peer.",
        now.waiting_requests);
  const char* peers_help = "Peers that are in use, by the state of their stream.";
  gauge("xrcm_peers", peers_help, now.peers_up, {{"state", "up"}});
  gauge("xrcm_peers", peers_help, now.peers_down, {{"state", "down"}});
  gauge("xrcm_draining", "1 while new domains are refused.", now.draining);
}

}  // namespace

struct Metrics::State {
  Registry registry;
  prometheus::Family<prometheus::Counter>& failures =
      Counters(registry, "xrcm_failures_total", "Requests that failed.");
  prometheus::Counter& repairs =
      Counters(registry, "xrcm_repairs_total", "Broken connections that were made again.").Add({});
  prometheus::Counter& evictions =
      Counters(registry, "xrcm_evictions_total",
               "Connections from this node that were closed because an adapter was out of QPs.")
          .Add({});
  prometheus::Counter& qp_waits =
      Counters(registry, "xrcm_qp_waits_total",
               "Times that a connection had to wait for a QP of this node.")
          .Add({});
  prometheus::Counter& rotations =
      Counters(registry, "xrcm_rotations_total", "Batches of adopted QPs that were freed.").Add({});
  prometheus::Counter& resolve_calls =
      Counters(registry, "xrcm_resolve_calls_total", "Batches of queues that clients asked for.")
          .Add({});
  prometheus::Counter& restarts =
      Counters(registry, "xrcm_restarts_total", "Restarts that found the daemon's state.").Add({});
  // The buckets range from one idle round trip to a wait for a rank that starts late.
  prometheus::Histogram& connects =
      prometheus::BuildHistogram()
          .Name("xrcm_connect_duration_seconds")
          .Help("Time from a client's connect request to the answer, for those that succeed.")
          .Register(registry)
          .Add({}, std::vector{0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0,
                               2.5, 10.0, 60.0});
  const system_clock::time_point started = system_clock::now();

  std::mutex values_mutex;
  MetricsSnapshot snapshot;
  std::optional<system_clock::time_point> certificate_expiry;

  // Separate from values_mutex: stopping the server waits for scrapes, which take that mutex.
  std::mutex server_mutex;
  std::unique_ptr<HttpServer> server;
};

Metrics::Metrics() : state_(std::make_unique<State>()) {
  // These start at 0, because alerts use rate(), which misses a series that first appears at 1.
  for (const auto& [code, reason] : kReasons) {
    state_->failures.Add({{"operation", Label(Operation::kConnect)}, {"reason", reason}});
  }
}

Metrics::~Metrics() { state_->server.reset(); }

Status Metrics::Listen(const std::optional<Address>& address) {
  const std::lock_guard lock(state_->server_mutex);
  if (!address) {
    state_->server.reset();
  } else if (!state_->server || state_->server->address() != *address) {
    XRCM_ASSIGN_OR_RETURN(state_->server, HttpServer::Start(*address, [this] { return Render(); }));
  }
  return {};
}

void Metrics::Update(MetricsSnapshot snapshot) {
  const std::lock_guard lock(state_->values_mutex);
  state_->snapshot = std::move(snapshot);
}

void Metrics::SetCertificateExpiry(std::optional<system_clock::time_point> expiry) {
  const std::lock_guard lock(state_->values_mutex);
  state_->certificate_expiry = expiry;
}

void Metrics::ObserveConnect(std::chrono::nanoseconds latency) {
  state_->connects.Observe(Seconds(latency));
}

void Metrics::CountFailure(Operation operation, int error) {
  state_->failures.Add({{"operation", Label(operation)}, {"reason", Reason(error)}}).Increment();
}

void Metrics::CountRepair() { state_->repairs.Increment(); }
void Metrics::CountEviction() { state_->evictions.Increment(); }
void Metrics::CountQpWait() { state_->qp_waits.Increment(); }

void Metrics::CountRotation() { state_->rotations.Increment(); }
void Metrics::CountResolveCall() { state_->resolve_calls.Increment(); }

void Metrics::CountRestarts(uint64_t count) {
  state_->restarts.Increment(static_cast<double>(count));
}

std::string Metrics::Render() const {
  // Built for each scrape, so that it shows one consistent snapshot, and no rail that has gone.
  Registry gauges;
  Gauges(gauges, "xrcm_start_time_seconds", "When this daemon started, in Unix time.")
      .Add({})
      .Set(Seconds(state_->started.time_since_epoch()));
  {
    const std::lock_guard lock(state_->values_mutex);
    AddGauges(state_->snapshot, gauges);
    if (state_->certificate_expiry) {
      Gauges(gauges, "xrcm_certificate_expiry_timestamp_seconds",
             "When the node's certificate expires, in Unix time.")
          .Add({})
          .Set(Seconds(state_->certificate_expiry->time_since_epoch()));
    }
  }
  const prometheus::TextSerializer text;
  return text.Serialize(gauges.Collect()) + text.Serialize(state_->registry.Collect());
}

}  // namespace xrcm::daemon
