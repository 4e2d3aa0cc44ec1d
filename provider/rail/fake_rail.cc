#include "provider/rail/fake_rail.h"

#include <sys/eventfd.h>

#include <stdexcept>

#include "provider/rail/rail_names.h"

namespace xrcm::ofi {
namespace {

// A route's handle points to its wire, and for a watch one byte into it.
bool IsWatch(Route route) { return (reinterpret_cast<uintptr_t>(route.handle) & 1) != 0; }
FakeFabric::Wire& WireOf(Route route) {
  return *reinterpret_cast<FakeFabric::Wire*>(static_cast<char*>(route.handle) -
                                              (IsWatch(route) ? 1 : 0));
}

bool HasPeer(const FakeFabric::Wire& wire) { return wire.to->host->alive && wire.to->present; }

struct FakeRegion final : RegionKeys {
  FakeRegion(FakeFabric& in_fabric, FakeFabric::Host& of_host) : fabric(in_fabric), host(of_host) {}
  ~FakeRegion() { Revoke(); }
  void Revoke() override {
    const std::lock_guard lock(fabric.mutex());
    host.regions.erase(key);
  }

  FakeFabric& fabric;
  FakeFabric::Host& host;
  uint32_t key = 0;
};

}  // namespace

Failure FakeRail::Open(FakeFabric& fabric, Rails& rails) {
  Fd event_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event_fd) return FromErrno(errno, "eventfd");
  // So that running out of memory never destroys a rail, which takes the mutex.
  rails.fabric.reserve(1);
  const std::lock_guard lock(fabric.mutex());
  FakeFabric::Port& port = fabric.AddHost().ports.front();
  rails.fabric.push_back(std::make_unique<FakeRail>(fabric, port));
  port.event_fd = std::move(event_fd);
  return {};
}

FakeRail::~FakeRail() {
  StopTraffic();
  const std::lock_guard lock(fabric_.mutex());
  fabric_.KillHost(*port_.host);
  port_.event_fd.Reset();
  port_.inbox.clear();
}

void FakeRail::StopTraffic() {
  const std::lock_guard lock(fabric_.mutex());
  for (auto& [id, wire] : port_.wires) {
    wire.in_flight.clear();
    wire.executed = 0;
  }
}

Region FakeRail::ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) {
  if (port_.host->refuses_to_pin) {
    errno = EFAULT;
    return nullptr;
  }
  auto region = std::make_shared<FakeRegion>(fabric_, *port_.host);
  const std::lock_guard lock(fabric_.mutex());
  region->key = fabric_.NewKey();
  region->lkeys.Set(rail_id(), region->key);
  region->rkeys.Set(rail_id(), region->key);
  region->remote_offset = remote_offset;
  port_.host->regions[region->key] = {bytes, access, remote_offset, port_.rail,
                                      port_.id.generation};
  return region;
}

RailStatus FakeRail::Refuse(RailStatus status, int code, const char* reason) {
  last_failure_ = {code, reason};
  return status;
}

RailStatus FakeRail::Connect(const Address& peer, Route& route) {
  if (!peer.valid()) throw std::logic_error("a connect without the peer's address");
  const std::lock_guard lock(fabric_.mutex());
  FakeFabric::Wire& wire = fabric_.WireBetween(port_, peer.id);
  if (wire.connected) throw std::logic_error("a second route is connected to one peer");
  route.handle = &wire;
  if (!port_.present) return Refuse(RailStatus::kLinkDown, ENODEV, "the device is away");
  if (wire.connect_attempts++ < fabric_.options().connect_attempts) return RailStatus::kBusy;
  if (!HasPeer(wire)) return Refuse(RailStatus::kPeerGone, FI_EHOSTUNREACH, kPeerEnded);
  if (!port_.link_up) return Refuse(RailStatus::kLinkDown, ENETDOWN, "the port is down");
  if (std::exchange(wire.fail_next_connect, false)) {
    return Refuse(RailStatus::kFailed, ETIMEDOUT, "the connect timed out");
  }
  wire.connected = true;
  wire.connected_in = {port_.id.generation, wire.to->id.generation};
  return RailStatus::kOk;
}

void FakeRail::Release(Route& route) {
  if (route.handle == nullptr) return;
  const std::lock_guard lock(fabric_.mutex());
  FakeFabric::Wire& wire = WireOf(std::exchange(route, {}));
  if (!wire.in_flight.empty() || wire.unpolled_verdicts != 0) {
    throw std::logic_error("a route was released with requests in flight");
  }
  wire.connected = false;
  wire.must_report_death &= wire.watched;
  wire.connect_attempts = 0;
}

bool FakeRail::IsPeerGone(Route route) const {
  const std::lock_guard lock(fabric_.mutex());
  const FakeFabric::Wire& wire = WireOf(route);
  return !wire.to->host->alive ||
         !FakeFabric::IsIntact(wire, IsWatch(route) ? wire.watched_in : wire.connected_in);
}

PeerRail FakeRail::PeerRailOf(Route route) const {
  const std::lock_guard lock(fabric_.mutex());
  const FakeFabric::Port& peer = *WireOf(route).to;
  RailNames names;
  for (const FakeFabric::Port& port : peer.host->ports) names[port.rail] = port.role.name;
  return {.id = peer.id, .rail_count = peer.host->rail_count, .names_hash = HashOf(names)};
}

RailStatus FakeRail::Watch(const Address& peer, Route& route) {
  const std::lock_guard lock(fabric_.mutex());
  FakeFabric::Wire& wire = fabric_.WireBetween(port_, peer.id);
  if (!port_.present) return Refuse(RailStatus::kFailed, ENODEV, "the device is away");
  if (wire.to->host->daemon_is_down) {
    return Refuse(RailStatus::kLinkDown, ETIMEDOUT, "the daemon does not answer");
  }
  if (std::exchange(route.handle, reinterpret_cast<char*>(&wire) + 1) == nullptr) {
    wire.watch_found_nobody = !HasPeer(wire);
    return RailStatus::kBusy;
  }
  if (wire.watch_found_nobody || !HasPeer(wire)) {
    return Refuse(RailStatus::kPeerGone, FI_EHOSTUNREACH, kPeerEnded);
  }
  wire.watched = true;
  wire.watched_in = {port_.id.generation, wire.to->id.generation};
  return RailStatus::kOk;
}

void FakeRail::Unwatch(Route& route) {
  const std::lock_guard lock(fabric_.mutex());
  if (route.handle != nullptr) WireOf(std::exchange(route, {})).watched = false;
}

Blocking FakeRail::FindBlocking(Route route) {
  const std::lock_guard lock(fabric_.mutex());
  const FakeFabric::Wire& wire = WireOf(route);
  if (wire.in_flight.empty() || wire.in_flight.front().packet.empty()) return Blocking::kNothing;
  return wire.room_taken != 0 ? Blocking::kOtherRoutes : Blocking::kOwnRequests;
}

bool FakeRail::Cut(Route route) {
  const std::lock_guard lock(fabric_.mutex());
  ++WireOf(route).cuts_by_sender;
  return fabric_.CutWire(WireOf(route), /*late=*/1, Verdict::kCut);
}

void FakeRail::ArmWakeUp(WakeOn work) {
  const std::lock_guard lock(fabric_.mutex());
  port_.armed_for = std::max(port_.armed_for, work);
}

WakeOn FakeRail::armed_for() const {
  const std::lock_guard lock(fabric_.mutex());
  return port_.armed_for;
}

RailStatus FakeRail::PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) {
  if (head.size() + tail.size() > kMaxPacketSize) throw std::logic_error("a packet is too long");
  std::string packet(head.data(), head.size());
  packet.resize(head.size() + tail.size());
  tail.CopyTo(packet.data() + head.size());
  return Post(route, {.request = &request, .packet = std::move(packet)});
}

RailStatus FakeRail::PostRead(Route route, const Extent& extent, RailRequest& request) {
  return Post(route, {.request = &request, .extent = extent});
}

RailStatus FakeRail::PostWrite(Route route, const Extent& extent, RailRequest& request) {
  return Post(route, {.request = &request, .extent = extent, .is_write = true});
}

RailStatus FakeRail::PostProbe(Route route, RailRequest& request) {
  return Post(route, {.request = &request, .is_probe = true});
}

RailStatus FakeRail::Post(Route route, FakeFabric::Work work) {
  const std::lock_guard lock(fabric_.mutex());
  if (route.handle == nullptr || !WireOf(route).connected || WireOf(route).from != &port_) {
    throw std::logic_error("a post on a route that this rail has not connected");
  }
  FakeFabric::Wire& wire = WireOf(route);
  if (wire.unpolled_failures != 0 ||
      wire.in_flight.size() + wire.unpolled_verdicts + wire.room_taken >= fabric_.options().depth) {
    return RailStatus::kBusy;
  }
  if (!port_.host->alive) return Refuse(RailStatus::kFailed, ESTALE, "the device has gone");
  if (!port_.link_up) return Refuse(RailStatus::kLinkDown, ENETDOWN, "the port is down");
  if (!port_.present || port_.id.generation != wire.connected_in.first) {
    return Refuse(RailStatus::kLinkDown, ENODEV, "the device has been away");
  }
  wire.in_flight.push_back(std::move(work));
  if (fabric_.options().automatic) {
    fabric_.ExecuteNext(wire);
    fabric_.AcknowledgeNext(wire);
  }
  return RailStatus::kOk;
}

// The listener may post, so it is called without the fabric's mutex.
bool FakeRail::Poll(Listener& listener) {
  std::unique_lock lock(fabric_.mutex());
  size_t taken = 0;
  for (; taken < fabric_.options().poll_batch && !port_.inbox.empty(); ++taken) {
    const FakeFabric::Arrival arrival = std::move(port_.inbox.front());
    port_.inbox.pop_front();
    if (arrival.request != nullptr) --arrival.wire->unpolled_verdicts;
    lock.unlock();
    if (arrival.request == nullptr) {
      listener.OnPacket(arrival.packet);
    } else if (arrival.verdict == Verdict::kDelivered) {
      listener.OnDelivered(*arrival.request);
    } else {
      listener.OnUndelivered(*arrival.request, arrival.verdict, "an injected fault");
    }
    lock.lock();
    if (arrival.verdict != Verdict::kDelivered) --arrival.wire->unpolled_failures;
  }
  return taken != 0;
}

void FakeRail::TakeEvents(Listener& listener) {
  std::unique_lock lock(fabric_.mutex());
  if (!std::exchange(port_.has_events, false)) return;
  if (eventfd_t count = 0; port_.event_fd) eventfd_read(port_.event_fd.get(), &count);
  std::vector<uint64_t> dead;
  for (auto& [id, wire] : port_.wires) {
    if (std::exchange(wire.must_report_death, false)) dead.push_back(id);
  }
  const bool broken = !port_.host->alive;
  const bool lost = std::exchange(port_.must_report_loss, false);
  const bool returned = std::exchange(port_.must_report_return, false);
  lock.unlock();
  if (broken) return listener.OnBroken({FI_ECONNABORTED, "the device has gone"});
  if (returned) listener.OnRailReopened();
  if (port_.drops_events || lost) return listener.OnEventsMissed();
  for (const uint64_t id : dead) listener.OnPeerGone(id);
}

}  // namespace xrcm::ofi
