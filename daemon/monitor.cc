#include "daemon/monitor.h"

#include "daemon/config/listen_address.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {
namespace {

constexpr Time kGaugeDelay = std::chrono::milliseconds(200);
// An inspection opens the devices, which takes a core from a rank for some milliseconds. Between
// inspections, port events keep the state of a rail that has domains up to date.
constexpr Time kBetweenRailChecks = std::chrono::seconds(30);

}  // namespace

void Monitor::Listen(const std::optional<Address>& address) {
  listener_.Submit(0, [this, local = address]() mutable {
    if (local) {
      const Result<std::vector<std::string>> found = FindLocalAddresses(local->host);
      if (!found.ok()) {
        return Log(Severity::kError, nullptr,
                   "metrics.listen " + local->ToString() + ": " + found.error().message);
      }
      local->host = found->front();
    }
    if (Status listening = metrics_.Listen(local); !listening.ok()) {
      Log(Severity::kError, nullptr, listening.error().message);
    }
  });
}

void Monitor::WatchRails(std::function<void()> then) {
  node_.rails().Refresh([this, then = std::move(then)] {
    UpdateGauges();
    loop_.RunAfter(kBetweenRailChecks, [this] { WatchRails(); });
    if (then) then();
  });
}

void Monitor::NoteActivity() {
  if (std::exchange(update_due_, true)) return;
  loop_.RunAfter(kGaugeDelay, [this] {
    update_due_ = false;
    UpdateGauges();
  });
}

void Monitor::CountEvent(const effect::Count& count) {
  using Operation = Metrics::Operation;
  switch (count.what) {
    case effect::Count::kConnected:
      return metrics_.ObserveConnect(count.latency);
    case effect::Count::kRepair:
      return metrics_.CountRepair();
    case effect::Count::kResolveCall:
      return metrics_.CountResolveCall();
    case effect::Count::kRotation:
      return metrics_.CountRotation();
    case effect::Count::kEviction:
      return metrics_.CountEviction();
    case effect::Count::kQpWait:
      return metrics_.CountQpWait();
    case effect::Count::kResolveFailed:
      return metrics_.CountFailure(Operation::kResolve, count.error);
    case effect::Count::kConnectFailed:
      return metrics_.CountFailure(Operation::kConnect, count.error);
    case effect::Count::kAcceptFailed:
      return metrics_.CountFailure(Operation::kAccept, count.error);
    case effect::Count::kPeerFailed:
      return metrics_.CountFailure(Operation::kPeer, count.error);
  }
}

void Monitor::UpdateGauges() {
  const v1::NodeStatus status = node_.commands().StatusFor({.privileged = true});
  MetricsSnapshot snapshot{.domains = status.domains(),
                           .clients = status.clients(),
                           .queues = status.queues(),
                           .connections = status.connections(),
                           .waiting_requests = status.waiting_requests(),
                           .peers_up = status.peers_up(),
                           .draining = status.draining()};
  for (const auto& [peer, link] : node_.links().all()) {
    snapshot.peers_down += link.down();
  }
  for (const auto& [id, domain] : node_.domains().all())
    snapshot.adopted_qps += domain.qps.adopted_count();
  for (const v1::DeviceInfo& device : node_.rails().devices()->devices()) {
    MetricsSnapshot::Rail rail{device.port().rail(), !device.has_error(), 0, device.max_qp()};
    rail.rate_mbps = device.rate_mbps();
    rail.port_errors.insert(device.error_counters().begin(), device.error_counters().end());
    for (const auto& [id, domain] : node_.domains().all()) {
      if (!domain.open() || domain.key().rail != rail.name) continue;
      rail.receive_qps += domain.qps.live_count();
      rail.up = domain.port().active();
    }
    snapshot.rails.push_back(std::move(rail));
  }
  metrics_.Update(std::move(snapshot));
}

}  // namespace xrcm::daemon
