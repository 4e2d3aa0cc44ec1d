#include "provider/rail/fake_fabric.h"

#include <sys/eventfd.h>

#include <cstring>
#include <stdexcept>

namespace xrcm::ofi {
namespace {

// An inbox of this many raises an event, as an SRQ does that runs low.
constexpr size_t kInboxLimit = 4;

// Null unless the key is good for these bytes.
const FakeFabric::Registration* FindRegion(const FakeFabric::Port& port, uint32_t key,
                                           uint64_t address, size_t size, bool is_remote) {
  const auto found = port.host->regions.find(key);
  if (found == port.host->regions.end()) return nullptr;
  if (found->second.rail != port.rail || found->second.generation != port.id.generation) {
    throw std::logic_error("a key is used on a rail that it is not for");
  }
  if (is_remote) address -= found->second.remote_offset;
  const bool covers =
      address + size >= address && found->second.range.Covers({address, address + size});
  return covers ? &found->second : nullptr;
}

}  // namespace

FakeFabric::Host& FakeFabric::AddHost() {
  Host& host = hosts_.emplace_back();
  host.address = {.id = hosts_.size(),
                  .rank = Address::kLastService + static_cast<uint32_t>(hosts_.size()),
                  .node = "fake"};
  for (size_t rail = 0; rail < options_.rails; ++rail) {
    host.ports.push_back({.host = &host,
                          .rail = rail,
                          .id = {host.rail_count++},
                          .role = {.name = std::string_view("abcdefgh").substr(rail, 1)}});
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
  if (!wire.to->host->alive || !IsIntact(wire, wire.connected_in))
    return RefuseNext(wire, Verdict::kPeerGone);
  if (!wire.from->link_up || !wire.to->link_up) return CutWire(wire, 0);
  const Work& work = wire.in_flight[wire.executed];
  if (!work.packet.empty()) {
    if (wire.to->out_of_buffers) return false;
    DeliverPacket(wire, work.packet);
    WakeUpIfArmed(*wire.to, work.request->wakes_peer ? WakeOn::kUrgentWork : WakeOn::kAnyWork);
    wire.last_packet = work.packet;
  } else if (!work.is_probe && !ExecuteTransfer(wire, work)) {
    return RefuseNext(wire, Verdict::kRejected);
  }
  wire.to->delivered_bytes += work.packet.size() + work.extent.size;
  ++wire.executed;
  return true;
}

bool FakeFabric::ExecuteTransfer(const Wire& wire, const Work& work) {
  const Extent& extent = work.extent;
  if (extent.lkey) {
    const Registration* const local =
        FindRegion(*wire.from, *extent.lkey, reinterpret_cast<uintptr_t>(extent.local), extent.size,
                   /*is_remote=*/false);
    if (local == nullptr || (!work.is_write && local->access != Access::kLocalWrite)) {
      throw std::logic_error("a transfer is in flight on memory that is not registered for it");
    }
  } else if (extent.size > kMaxBouncedSize) {
    throw std::logic_error("a transfer is too long for a bounce buffer");
  }
  const Registration* const remote =
      FindRegion(*wire.to, extent.rkey, extent.remote_address, extent.size, /*is_remote=*/true);
  if (remote == nullptr ||
      !(work.is_write ? AllowsRemoteWrite : AllowsRemoteRead)(remote->access)) {
    return false;
  }
  char* const there = reinterpret_cast<char*>(extent.remote_address - remote->remote_offset);
  std::memmove(work.is_write ? there : extent.local, work.is_write ? extent.local : there,
               extent.size);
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
  if (!IsIntact(wire, wire.connected_in)) late = 0;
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
  for (const Port& port : host.ports) TellPeersOfEnd(port);
}

void FakeFabric::RemoveDevice(Port& port) {
  if (!std::exchange(port.present, false)) return;
  while (Land(port)) continue;
  for (auto& [id, wire] : port.wires) {
    CutWire(wire, 0);
    wire.late_packets.clear();
  }
  port.must_report_loss = true;
  RaiseEvent(port);
  TellPeersOfEnd(port);
}

void FakeFabric::RestoreDevice(Port& port) {
  if (std::exchange(port.present, true)) return;
  ++port.id.generation;
  port.must_report_return = true;
  RaiseEvent(port);
}

bool FakeFabric::IsIntact(const Wire& wire, std::pair<uint8_t, uint8_t> generations) {
  return wire.from->present && wire.to->present &&
         generations == std::pair(wire.from->id.generation, wire.to->id.generation);
}

void FakeFabric::TellPeersOfEnd(const Port& ended) {
  for (Host& other : hosts_) {
    if (other.ports.size() <= ended.rail) continue;  // Memory ran out while it was added.
    Port& port = other.ports[ended.rail];
    while (Land(port)) continue;
    const auto found = port.wires.find(ended.host->address.id);
    if (found == port.wires.end()) continue;
    Wire& wire = found->second;
    wire.late_packets.clear();
    wire.last_packet.clear();
    if (!wire.connected && !wire.watched) continue;
    wire.must_report_death = true;
    RaiseEvent(port);
  }
}

void FakeFabric::DeliverPacket(Wire& wire, const std::string& packet) {
  if (!wire.to->host->alive || !wire.from->host->alive) return;
  if (!wire.to->present || !wire.from->present) return;
  if (options_.delays_landing) return wire.to->landing.push_back(packet);
  wire.to->inbox.push_back({.packet = packet});
  if (options_.automatic && wire.to->inbox.size() >= kInboxLimit) RaiseEvent(*wire.to);
}

bool FakeFabric::Land(Port& port) {
  if (port.landing.empty()) return false;
  port.inbox.push_back({.packet = std::move(port.landing.front())});
  port.landing.pop_front();
  return true;
}

void FakeFabric::GiveVerdict(Wire& wire, Verdict verdict) {
  wire.from->inbox.push_back(
      {.request = wire.in_flight.front().request, .wire = &wire, .verdict = verdict});
  wire.in_flight.pop_front();
  if (wire.executed != 0) --wire.executed;
  ++wire.unpolled_verdicts;
  if (verdict == Verdict::kDelivered) return WakeUpIfArmed(*wire.from, WakeOn::kAnyWork);
  ++wire.unpolled_failures;
  WakeUpIfArmed(*wire.from, WakeOn::kUrgentWork);
}

void FakeFabric::WakeUpIfArmed(Port& port, WakeOn work) {
  if (!options_.automatic || port.armed_for < work) return;
  port.armed_for = WakeOn::kNothing;
  RaiseEvent(port);
}

void FakeFabric::RaiseEvent(Port& port) {
  if (!std::exchange(port.has_events, true) && port.event_fd) eventfd_write(port.event_fd.get(), 1);
}

}  // namespace xrcm::ofi
