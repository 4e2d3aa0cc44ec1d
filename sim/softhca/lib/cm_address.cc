// librdmacm's options, and its address and route calls, which know their answers at once.

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

#include "sim/softhca/common/address.h"
#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

bool IsIp(const sockaddr* address) {
  return address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
}

std::string IpText(const CmAddress& address) {
  const void* bytes = &address.v4.sin_addr;
  if (address.family() == AF_INET6) bytes = &address.v6.sin6_addr;
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(address.family(), bytes, text, sizeof(text));
}

void StoreAddress(const CmAddress& address, sockaddr_storage& to) {
  std::memcpy(&to, &address, sizeof(address));
}

CmAddress AddressOf(const DeviceRecord& device, uint16_t port) {
  CmAddress address = {};
  address.v4 = {AF_INET, htons(port), {htonl(device.ip)}};
  return address;
}

// The port that has an address. One of NodeSpec::addresses stands for the port on `rail`.
const DeviceRecord* PortAt(const Node& here, const CmAddress& address, int rail) {
  const FabricRecord& fabric = here.arena.fabric();
  if (!fabric.ip) return nullptr;
  if (address.family() == AF_INET) {
    const uint32_t ip = ntohl(address.v4.sin_addr.s_addr);
    for (const NodeRecord& node : std::span(fabric.nodes, fabric.node_count)) {
      for (const DeviceRecord& port : std::span(node.devices, fabric.rails)) {
        if (port.present && port.ip == ip) return &port;
      }
    }
  }
  Request request = {Op::kFindAddress};
  request.SetName(IpText(address));
  const Reply reply = here.Ask(request);
  if (reply.error != 0 || !fabric.nodes[reply.number].devices[rail].present) return nullptr;
  return &fabric.nodes[reply.number].devices[rail];
}

int BindToRail(CmId& id, int rail) {
  if (const int error = AttachDevice(id, rail)) return error;
  id.route.addr.addr.ibaddr = {.sgid = RouteGid(id.node->arena.fabric(), *id.device->record),
                               .pkey = 0xffff};
  return 0;
}

int RailOf(const CmId& id) { return id.device != nullptr ? id.device->record->rail : kNoRail; }

void SetPeer(CmId& id, const DeviceRecord& peer, const CmAddress& address) {
  id.peer = &peer;
  StoreAddress(address, id.route.addr.dst_storage);
  id.route.addr.addr.ibaddr.dgid = RouteGid(id.node->arena.fabric(), peer);
}

void SetPath(CmId& id, uint8_t mtu) {
  constexpr uint8_t kExactly = 2;
  const bool roce = id.node->arena.fabric().link == Link::kRoce;
  id.path = {.dgid = id.route.addr.addr.ibaddr.dgid,
             .sgid = id.route.addr.addr.ibaddr.sgid,
             .dlid = htons(id.peer->lid),
             .slid = htons(id.device->record->lid),
             .hop_limit = roce ? kRoceHopLimit : uint8_t{0},
             .traffic_class = roce ? id.tos : uint8_t{0},
             .reversible = 1,
             .numb_path = 1,
             .pkey = 0xffff,
             .sl = static_cast<uint8_t>(roce ? id.tos >> 5 : 0),
             .mtu_selector = kExactly,
             .mtu = mtu,
             .rate_selector = kExactly,
             .rate = IBV_RATE_100_GBPS,
             .packet_life_time_selector = kExactly,
             .packet_life_time = kPacketLifetime};
  id.route.path_rec = &id.path;
  id.route.num_paths = 1;
}

// Ends a step with an event. Gives the result of the call.
int Report(CmId& id, rdma_cm_event_type type, int error) {
  const Reply reply = id.Command({.op = Op::kCmResolved,
                                  .cm = {.type = type,
                                         .status = -error,
                                         .rail = RailOf(id),
                                         .local = CmAddress::Of(&id.route.addr.src_addr)}});
  return MinusOneIf(reply.error != 0 ? reply.error : id.Complete());
}

// The wildcard and the loopback address lead to the caller's own port.
const DeviceRecord* Destination(const CmId& id, const CmAddress& address) {
  if (!address.IsAny()) return PortAt(*id.node, address, std::max(RailOf(id), 0));
  if (id.device != nullptr) return id.device->record;
  const std::vector<Device*> devices = id.node->PresentDevices();
  return devices.empty() ? nullptr : devices[0]->record;
}

template <typename Value, typename Field>
int SetOption(Field& field, const void* value, size_t size) {
  if (size != sizeof(Value)) return EINVAL;
  field = *static_cast<const Value*>(value);
  return 0;
}

int SetIdOption(CmId& id, int name, const void* value, size_t size) {
  switch (name) {
    case RDMA_OPTION_ID_TOS:
      return SetOption<uint8_t>(id.tos, value, size);
    case RDMA_OPTION_ID_ACK_TIMEOUT:
      if (id.KernelQpType() != IBV_QPT_RC && id.KernelQpType() != IBV_QPT_XRC_SEND) return EINVAL;
      return SetOption<uint8_t>(id.ack_timeout, value, size);
    // The broker learns these two with the bind.
    case RDMA_OPTION_ID_REUSEADDR:
      return id.stage == CmId::kIdle ? SetOption<int>(id.reuses_address, value, size) : EOPNOTSUPP;
    case RDMA_OPTION_ID_AFONLY:
      return id.stage == CmId::kIdle ? SetOption<int>(id.one_family, value, size) : EOPNOTSUPP;
    default:
      return ENOSYS;
  }
}

}  // namespace

int BindAddress(CmId& id, const CmAddress& address) {
  if (id.stage != CmId::kIdle) return EINVAL;
  if (!address.IsAny()) {
    const DeviceRecord* port = PortAt(*id.node, address, 0);
    if (port == nullptr || &id.node->arena.NodeOf(*port) != id.node->record) return EADDRNOTAVAIL;
    if (const int error = BindToRail(id, port->rail)) return error;
  }
  const Reply reply =
      id.Command({.op = Op::kCmBind,
                  .cm = {.space = id.ps,
                         .qp_type = id.KernelQpType(),
                         .reuses_address = id.reuses_address,
                         .one_family = id.one_family.value_or(address.family() == AF_INET),
                         .rail = RailOf(id),
                         .local = address}});
  if (reply.error != 0) {
    DetachDevice(id);
    return reply.error;
  }
  CmAddress bound = address;
  bound.SetPort(reply.number);
  StoreAddress(bound, id.route.addr.src_storage);
  id.stage = CmId::kBound;
  return 0;
}

int AdoptRoute(CmId& id, const CmMessage& request) {
  if (const int error = BindToRail(id, request.rail)) return error;
  StoreAddress(request.local, id.route.addr.src_storage);
  SetPeer(id, id.node->arena.fabric().nodes[request.peer_node].devices[request.rail],
          request.remote);
  id.tos = request.offer.tos;
  if (!id.IsDatagram()) SetPath(id, request.offer.mtu);
  return 0;
}

ibv_ah_attr AddressVector(const CmId& id) {
  ibv_ah_attr vector = PathTo(id.node->arena.fabric(), *id.peer);
  // The peer may have been given another address since.
  vector.dlid = ntohs(id.path.dlid);
  if (vector.is_global != 0) vector.grh.dgid = id.path.dgid;
  vector.grh.traffic_class = id.path.traffic_class;
  vector.sl = id.path.sl;
  vector.static_rate = id.path.rate;
  return vector;
}

extern "C" {

int rdma_set_option(rdma_cm_id* id, int level, int name, void* value, size_t size) {
  if (level != RDMA_OPTION_ID) return MinusOneIf(level == RDMA_OPTION_IB ? EOPNOTSUPP : ENOSYS);
  return MinusOneIf(SetIdOption(CmId::Of(id), name, value, size));
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
  if (!IsIp(address)) {
    return MinusOneIf(address != nullptr && address->sa_family == AF_IB ? EAFNOSUPPORT : EINVAL);
  }
  return MinusOneIf(BindAddress(CmId::Of(id), CmAddress::Of(address)));
}

int rdma_resolve_addr(rdma_cm_id* verbs, sockaddr* source, sockaddr* destination, int /*timeout*/) {
  CmId& id = CmId::Of(verbs);
  if (!IsIp(destination) || id.stage > CmId::kBound) return MinusOneIf(EINVAL);
  CmAddress remote = CmAddress::Of(destination);
  if (id.stage == CmId::kIdle) {
    CmAddress any = {.v6 = {.sin6_family = remote.family()}};
    const bool given = source != nullptr && source->sa_family != AF_UNSPEC;
    if (rdma_bind_addr(&id, given ? source : reinterpret_cast<sockaddr*>(&any)) != 0) return -1;
  }
  if (!id.node->arena.fabric().ip) return Report(id, RDMA_CM_EVENT_ADDR_ERROR, ENODEV);
  const DeviceRecord* peer = Destination(id, remote);
  if (peer != nullptr && id.device == nullptr) {
    if (const int error = BindToRail(id, peer->rail)) return MinusOneIf(error);
    StoreAddress(AddressOf(*id.device->record, ntohs(rdma_get_src_port(&id))),
                 id.route.addr.src_storage);
  }
  if (peer == nullptr || !Linked(*id.device->record, *peer)) {
    return Report(id, RDMA_CM_EVENT_ADDR_ERROR, ETIMEDOUT);
  }
  SetPeer(id, *peer, remote);
  id.stage = CmId::kAddressResolved;
  return Report(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(rdma_cm_id* verbs, int /*timeout*/) {
  CmId& id = CmId::Of(verbs);
  if (id.stage != CmId::kAddressResolved) return MinusOneIf(EINVAL);
  const Arena& arena = id.node->arena;
  const bool roce = arena.fabric().link == Link::kRoce;
  ++id.device->record->route_queries;
  // InfiniBand asks the subnet manager. RoCE answers from what it knows of its own port.
  if (!roce && !Linked(*id.device->record, *id.peer)) {
    return Report(id, RDMA_CM_EVENT_ROUTE_ERROR, ETIMEDOUT);
  }
  const ibv_mtu mtu = id.node->record->mtu;
  SetPath(id, roce ? mtu : std::min(mtu, arena.NodeOf(*id.peer).mtu));
  id.stage = CmId::kRouteResolved;
  return Report(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

// The port has the same place in both families.
__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return id->route.addr.dst_sin.sin_port; }

}  // extern "C"
}  // namespace softhca
