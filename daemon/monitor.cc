#include "daemon/monitor.h"

#include "daemon/core/events.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {
namespace {

constexpr Time kGaugeDelay = std::chrono::milliseconds(200);
// Each look opens the devices, which takes a core from a rank for some milliseconds. A rail with
// domains on it is known from their events meanwhile.
constexpr Time kBetweenRailChecks = std::chrono::seconds(30);

}  // namespace

void Monitor::Listen(const std::optional<Address>& address) {
  listener_.Submit(0, [this, address] {
    if (Status listening = metrics_.Listen(address); !listening.ok()) {
      Log(Severity::kError, nullptr, listening.error().message);
    }
  });
}

void Monitor::WatchRails(std::function<void()> then) {
  InspectRails(node_, [this, then = std::move(then)](Node&) {
    UpdateGauges();
    node_.At(node_.now + kBetweenRailChecks, [this](Node&) { WatchRails(); });
    if (then) then();
  });
}

void Monitor::NoteActivity() {
  if (std::exchange(update_due_, true)) return;
  node_.At(node_.now + kGaugeDelay, [this](Node&) {
    update_due_ = false;
    UpdateGauges();
  });
}

void Monitor::Count(const effect::Count& count) {
  using Operation = Metrics::Operation;
  switch (count.what) {
    case effect::Count::kConnected:
      return metrics_.ObserveConnect(count.latency);
    case effect::Count::kRepair:
      return metrics_.CountRepair();
    case effect::Count::kRotation:
      return metrics_.CountRotation();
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
  const v1::NodeStatus status = StatusOf(node_, {.privileged = true});
  MetricsSnapshot snapshot{.domains = status.domains(),
                           .clients = status.clients(),
                           .queues = status.queues(),
                           .connections = status.connections(),
                           .waiting_requests = status.waiting_requests(),
                           .peers_up = status.peers_up(),
                           .draining = status.draining()};
  for (const auto& [peer, link] : node_.links) {
    snapshot.peers_down += link.out.down();
  }
  for (const auto& [id, domain] : node_.domains) snapshot.adopted_qps += domain.adopted_qps;
  for (const v1::DeviceInfo& device : node_.devices->devices()) {
    MetricsSnapshot::Rail rail{device.port().rail(), !device.has_error(), 0, device.max_qp()};
    for (const auto& [id, domain] : node_.domains) {
      if (!domain.open || domain.key.rail != rail.name) continue;
      rail.receive_qps += domain.live_qp_by_number.size();
      rail.up = domain.port.active();
    }
    snapshot.rails.push_back(std::move(rail));
  }
  metrics_.Update(std::move(snapshot));
}

}  // namespace xrcm::daemon
