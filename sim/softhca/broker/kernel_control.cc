// The Kernel as Control sees it: the fabric's description, counts and faults.

#include <arpa/inet.h>

#include <bit>
#include <cerrno>
#include <stdexcept>

#include "sim/softhca/broker/kernel.h"

namespace softhca {
namespace {

void CheckRange(const std::string& what, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  throw std::runtime_error(what + " is " + std::to_string(value) + ", but must be from " +
                           std::to_string(low) + " to " + std::to_string(high));
}

// The spelling that inet_ntop gives, which is what the library asks with.
std::string CanonicalAddress(const std::string& text) {
  for (const int family : {AF_INET, AF_INET6}) {
    in6_addr bytes;
    char canonical[INET6_ADDRSTRLEN];
    if (inet_pton(family, text.c_str(), &bytes) == 1) {
      return inet_ntop(family, &bytes, canonical, sizeof(canonical));
    }
  }
  throw std::runtime_error("'" + text + "' is not an IP address");
}

}  // namespace

Kernel::Kernel(const FabricSpec& spec, int backlog_epoll, const std::string& sysfs)
    : costs_(spec.costs),
      backlog_epoll_(backlog_epoll),
      arena_(pages_.arena()),
      fabric_(arena_.fabric()),
      connection_manager_(fabric_, backlog_epoll) {
  CheckRange("the number of nodes", std::ssize(spec.nodes), 1, kMaxNodes);
  CheckRange("the number of rails", spec.rails, 1, kMaxRails);
  fabric_.link = spec.link;
  fabric_.ip = spec.ip;
  fabric_.memlock_limit = spec.memlock_limit;
  fabric_.in_flight_seed = spec.in_flight_seed;
  fabric_.bandwidth = spec.bandwidth;
  fabric_.rails = spec.rails;
  fabric_.pid_namespace = PidNamespace();
  devices_.reserve(spec.nodes.size() * spec.rails);
  for (const auto& [rail, cpus] : spec.local_cpus) {
    CheckRange("the rail that has local CPUs", rail, 0, spec.rails - 1);
  }
  while (fabric_.node_count < std::ssize(spec.nodes)) AddNode(spec, fabric_.node_count++, sysfs);
}

void Kernel::AddNode(const FabricSpec& fabric, int index, const std::string& sysfs) {
  const NodeSpec& spec = fabric.nodes[index];
  NodeRecord& node = fabric_.nodes[index];
  CheckRange("the length of a node's name", std::ssize(spec.name), 1, sizeof(node.name) - 1);
  CheckRange(spec.name + "'s read depth", spec.read_depth, 0, UINT8_MAX);
  CheckRange(spec.name + "'s QP limit", spec.qp_limit, 0, kMaxQps);
  const auto mtu = static_cast<unsigned>(spec.mtu);
  if (mtu < 256 || mtu > 4096 || !std::has_single_bit(mtu)) {
    throw std::runtime_error(spec.name + "'s MTU is " + std::to_string(spec.mtu) +
                             ", but must be 256, 512, 1024, 2048 or 4096");
  }
  if (!node_by_name_.emplace(spec.name, index).second) {
    throw std::runtime_error("two nodes are named " + spec.name);
  }
  for (const std::string& address : spec.addresses) {
    if (node_by_address_.emplace(CanonicalAddress(address), index).first->second != index) {
      throw std::runtime_error("two nodes have the address " + address);
    }
  }
  spec.name.copy(node.name, spec.name.size());
  node.xrc = spec.xrc;
  node.mtu = static_cast<ibv_mtu>(std::countr_zero(mtu / 128));
  node.read_depth = spec.read_depth;

  for (int rail = 0; rail < fabric_.rails; ++rail) {
    DeviceRecord& record = node.devices[rail];
    record.node = index;
    record.rail = rail;
    // Different on each node, so that mixing up the two ends' numbers cannot work by luck.
    record.first_qpn = 0x100 * (index + 1);
    record.present = spec.has_device;
    record.up = true;
    InitRobustLock(&record.atomics);
    const uint32_t qps = spec.qp_limit != 0 ? spec.qp_limit : kMaxQps;
    const std::string cpus = fabric.local_cpus.contains(rail) ? fabric.local_cpus.at(rail) : "";
    devices_.push_back({.record = &record,
                        .sysfs = {SysfsPath(sysfs, node, rail), cpus},
                        .qpns = NumberPool(record.first_qpn, qps),
                        .destroy_time = costs_.destroy,
                        .configured = spec.has_device,
                        .raises_last_wqe = spec.last_wqe});
    AssignAddress(devices_.back());
  }
}

int Kernel::HandleControl(Call& call) {
  const Request& request = call.request;
  const auto found = node_by_name_.find(request.name);
  if (found == node_by_name_.end()) return ENODEV;
  if (request.rail != kAllRails && FindDevice(found->second, request.rail) == nullptr) {
    return ERANGE;
  }
  NodeRecord& node = fabric_.nodes[found->second];
  for (const auto& [op, fault] :
       {std::pair(Op::kCorrupt, &node.corrupt), std::pair(Op::kLoseAck, &node.lose_ack),
        std::pair(Op::kLoseTail, &node.lose_tail)}) {
    if (request.op == op || request.op == Op::kReboot) *fault = request.op == op;
  }
  for (int rail = 0; rail < fabric_.rails; ++rail) {
    if (request.rail == kAllRails || request.rail == rail) {
      ControlDevice(*FindDevice(found->second, rail), call);
    }
  }
  return 0;
}

void Kernel::ControlDevice(Device& device, Call& call) {
  const int64_t value = call.request.value;
  const auto announce = [&](ibv_event_type type) {
    ++fabric_.epoch;
    for (Context* context : device.contexts) {
      if (!context->record->destroyed) context->events.Push({.type = type});
    }
  };
  switch (call.request.op) {
    case Op::kCounts:
      Count(device, call.reply.counts);
      break;
    case Op::kNextProcess:
      for (const Context* context : device.contexts) {
        const uint32_t pid = context->peer.pid;
        uint32_t& next = call.reply.number;
        if (context->record->running && pid > value && (next == 0 || pid < next)) next = pid;
      }
      break;
    case Op::kSetPort:
      if (device.record->up.exchange(value != 0) != (value != 0)) {
        if (value == 0) device.sysfs.CountLinkDown();
        announce(value != 0 ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
      }
      break;
    case Op::kChangeAddress:
      ++device.address_changes;
      AssignAddress(device);
      announce(fabric_.link == Link::kRoce ? IBV_EVENT_GID_CHANGE : IBV_EVENT_LID_CHANGE);
      break;
    case Op::kSetCut:
      device.record->cut = value != 0;
      ++fabric_.epoch;
      break;
    case Op::kSetDestroyTime:
      device.destroy_time = value > 0 ? std::chrono::microseconds(value) : costs_.destroy;
      break;
    case Op::kRefuseModify:
      device.refuses_modify = value != 0;
      break;
    case Op::kSetPresent:
      value != 0 ? Add(device) : Remove(device);
      break;
    case Op::kReboot:
      Remove(device);
      if (device.configured) Add(device);
      break;
    default:
      break;
  }
}

void Kernel::AssignAddress(Device& device) {
  // Each node draws from a series of its own, which stays within the unicast LIDs.
  constexpr uint32_t kSeriesLength = 64;
  DeviceRecord& record = *device.record;
  const uint32_t host = device.address_changes % kSeriesLength * kMaxNodes + record.node + 1;
  const bool roce = fabric_.link == Link::kRoce;
  record.lid = roce ? 0 : host;
  record.ip = 10U << 24 | record.rail << 16 | (roce ? host : record.node + 1);
}

void Kernel::Count(const Device& device, NodeCounts& counts) const {
  uint64_t& bytes = counts.rail_bytes[device.record->rail];
  for (const auto& counter : device.record->delivered) bytes += counter.bytes;
  counts.delivered_bytes += bytes;
  counts.route_queries += device.record->route_queries;
  counts.domains += device.domains.size();
  counts.lost_receives += device.lost_receives;
  for (const auto& [qpn, qp] : device.qps) {
    const ibv_qp_type type = arena_.Qp(*device.record, qpn)->type;
    counts.send_qps += type == IBV_QPT_XRC_SEND;
    counts.recv_qps += type == IBV_QPT_XRC_RECV;
    counts.rc_qps += type == IBV_QPT_RC;
    counts.held_receives += qp.held && !qp.owns_queue && queues_.contains(qp.held->sink.queue);
  }
  for (const Context* context : device.contexts) {
    if (context->record->destroyed) continue;
    ++counts.contexts;
    counts.srqs += context->srqs.size();
    counts.cqs += context->cqs.size();
    counts.pds += context->record->pds;
    counts.mrs += context->record->mrs;
    counts.pinned_bytes += context->record->pinned_pages * getpagesize();
  }
}

void Kernel::Remove(Device& device) {
  connection_manager_.RemoveDevice(*device.record);
  device.record->present = false;
  device.sysfs.Remove();
  ++fabric_.epoch;
  // The SRQs go too, so no receive is lost to them.
  for (auto& [qpn, qp] : device.qps) qp.held.reset();
  // A survivor keeps its record and its memory keys, which no QP can reach, until it closes.
  for (Context* context : device.contexts) {
    if (context->record->destroyed.exchange(true)) continue;
    DestroyObjects(*context);
    context->channels.clear();
    context->events.Push({.type = IBV_EVENT_DEVICE_FATAL});
  }
}

void Kernel::Add(Device& device) {
  if (device.record->present) return;
  device.busy_until = {};
  device.refuses_modify = false;
  ++device.record->generation;
  device.record->up = true;
  device.record->present = true;
  ++fabric_.epoch;
}

}  // namespace softhca
