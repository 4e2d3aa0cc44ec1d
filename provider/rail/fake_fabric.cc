#include "provider/rail/fake_fabric.h"

#include <sys/eventfd.h>

#include <cstring>
#include <stdexcept>

namespace xrcm::ofi {
namespace {

// An inbox of this many raises an event, as an SRQ does that runs low.
constexpr size_t kInboxLimit = 4;

bool Allows(const FakeFabric::Host& host, uint32_t key, uint64_t address, size_t size,
            Access access) {
  const auto found = host.regions.find(key);
  return found != host.regions.end() && found->second.access == access &&
         found->second.range.Covers({address, address + size});
}

}  // namespace

FakeFabric::Host& FakeFabric::AddHost() {
  Host& host = hosts_.emplace_back();
  host.address = {
      .id = hosts_.size(), .rank = static_cast<uint32_t>(hosts_.size()), .node = "fake"};
  for (size_t rail = 0; rail < options_.rails; ++rail) {
    host.ports.push_back({.host = &host, .rail = rail});
  }
  return host;
}

FakeFabric::Wire& FakeFabric::WireBetween(Port& from, uint64_t peer_id) {
  Wire& wire = from.wires[peer_id];
  wire.from = &from;
  wire.to = &hosts_.at(peer_id - 1).ports[from.rail];
  return wire;
}

bool FakeFabric::ExecuteNext(Wire& wire) {
  if (wire.executed == wire.in_flight.size()) return false;
  if (!wire.to->host->alive) return RefuseNext(wire, Verdict::kPeerGone);
  if (!wire.from->link_up || !wire.to->link_up) return CutWire(wire, 0);
  const Work& work = wire.in_flight[wire.executed];
  if (!work.packet.empty()) {
    if (wire.to->out_of_buffers) return false;
    DeliverPacket(wire, work.packet);
    if (work.request->wakes_peer) WakeUpIfArmed(*wire.to);
    wire.last_packet = work.packet;
  } else if (!work.is_probe && !ExecuteRead(wire, work.read)) {
    return RefuseNext(wire, Verdict::kRejected);
  }
  ++wire.executed;
  return true;
}

bool FakeFabric::ExecuteRead(const Wire& wire, const ReadExtent& read) {
  if (!Allows(*wire.from->host, read.lkey, read.local_address, read.size, Access::kLocalWrite)) {
    throw std::logic_error("a read is in flight into memory that is not registered");
  }
  if (!Allows(*wire.to->host, read.rkey, read.remote_address, read.size, Access::kRemoteRead)) {
    return false;
  }
  std::memcpy(reinterpret_cast<void*>(read.local_address),
              reinterpret_cast<const void*>(read.remote_address), read.size);
  return true;
}

bool FakeFabric::AcknowledgeNext(Wire& wire) {
  if (wire.executed == 0) return false;
  GiveVerdict(wire, Verdict::kDelivered);
  return true;
}

bool FakeFabric::DeliverLatePacket(Wire& wire) {
  if (wire.late_packets.empty()) return false;
  DeliverPacket(wire, wire.late_packets.front());
  wire.late_packets.pop_front();
  return true;
}

bool FakeFabric::RepeatLastPacket(Wire& wire) {
  if (wire.last_packet.empty()) return false;
  DeliverPacket(wire, wire.last_packet);
  return true;
}

bool FakeFabric::CutWire(Wire& wire, size_t late, Verdict verdict) {
  if (wire.in_flight.empty()) return false;
  for (size_t i = wire.executed; i < wire.in_flight.size() && i < wire.executed + late; ++i) {
    if (!wire.in_flight[i].packet.empty()) wire.late_packets.push_back(wire.in_flight[i].packet);
  }
  while (!wire.in_flight.empty()) GiveVerdict(wire, verdict);
  return true;
}

bool FakeFabric::RefuseNext(Wire& wire, Verdict verdict) {
  if (wire.executed == wire.in_flight.size()) return false;
  while (wire.executed != 0) GiveVerdict(wire, Verdict::kDelivered);
  GiveVerdict(wire, verdict);
  while (!wire.in_flight.empty()) GiveVerdict(wire, Verdict::kNotDelivered);
  return true;
}

void FakeFabric::KillHost(Host& host) {
  host.alive = false;
  for (Port& port : host.ports) {
    for (auto& [id, wire] : port.wires) CutWire(wire, 0);
    RaiseEvent(port);
  }
  for (Host& other : hosts_) {
    for (Port& port : other.ports) {
      const auto found = port.wires.find(host.address.id);
      if (found == port.wires.end() || !(found->second.connected || found->second.watched))
        continue;
      found->second.must_report_death = true;
      RaiseEvent(port);
    }
  }
}

void FakeFabric::DeliverPacket(Wire& wire, const std::string& packet) {
  if (!wire.to->host->alive || !wire.from->host->alive) return;
  wire.to->inbox.push_back({.packet = packet});
  if (options_.automatic && wire.to->inbox.size() >= kInboxLimit) RaiseEvent(*wire.to);
}

void FakeFabric::GiveVerdict(Wire& wire, Verdict verdict) {
  wire.from->inbox.push_back(
      {.request = wire.in_flight.front().request, .wire = &wire, .verdict = verdict});
  wire.in_flight.pop_front();
  if (wire.executed != 0) --wire.executed;
  ++wire.unpolled_verdicts;
  if (verdict == Verdict::kDelivered) return;
  ++wire.unpolled_failures;
  WakeUpIfArmed(*wire.from);
}

void FakeFabric::WakeUpIfArmed(Port& port) {
  if (options_.automatic && std::exchange(port.wake_up_armed, false)) RaiseEvent(port);
}

void FakeFabric::RaiseEvent(Port& port) {
  if (!std::exchange(port.has_events, true) && port.event_fd) eventfd_write(port.event_fd.get(), 1);
}

}  // namespace xrcm::ofi
