// librdmacm's address and route calls. Each has its answer at once. Any thread may call them.

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "sim/softhca/common/address.h"
#include "sim/softhca/lib/node.h"

namespace softhca {
namespace {

struct CmChannel : rdma_event_channel {
  Fd counter;  // Holds the length of `events`.
  std::mutex mutex;
  std::deque<rdma_cm_event> events;
};

struct CmId : rdma_cm_id {
  Node* node;
  Device* device;            // Once it is bound to one.
  const DeviceRecord* peer;  // Once its address is resolved.
  uint8_t tos;
  ibv_sa_path_rec path;
  rdma_cm_event last_event;  // For an id without a channel.
};

// librdmacm needs a device, and fails with ENODEV before anything else without one.
Node* NodeWithDevice() {
  std::string problem;
  Node* node = Node::Current(&problem);
  if (!problem.empty()) Warn("%s", problem.c_str());
  return node != nullptr && !node->PresentDevices().empty() ? node : NullWith(ENODEV);
}

// As in librdmacm, all ids share one context for each device, and it stays open. A device that
// has been removed and added again is another device.
ibv_context* SharedContext(Device& device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<std::tuple<pid_t, Device*, uint32_t>, ibv_context*>;
  const std::lock_guard lock(mutex);
  ibv_context*& context = contexts[{getpid(), &device, device.record->generation.load()}];
  if (context == nullptr) context = ibv_open_device(&device);
  return context;
}

bool IsIp(const sockaddr* address) {
  return address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
}

std::string IpText(const sockaddr* address) {
  const void* bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  if (address->sa_family == AF_INET6) {
    bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  }
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(address->sa_family, bytes, text, sizeof(text));
}

void StoreAddress(const sockaddr* address, sockaddr_storage& to) {
  std::memcpy(&to, address,
              address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
}

// The port that has an address. One of NodeSpec::addresses stands for the port on `rail`.
const DeviceRecord* PortAt(const Node& here, const sockaddr* address, int rail) {
  const FabricRecord& fabric = here.arena.fabric();
  if (!fabric.ip) return nullptr;
  if (address->sa_family == AF_INET) {
    const uint32_t ip = ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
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

ibv_gid RouteGid(const FabricRecord& fabric, const DeviceRecord& port) {
  return GidAt(fabric, port, fabric.link == Link::kRoce ? kRoceV2Ipv4GidIndex : 0)->value;
}

int BindToRail(CmId& id, int rail) {
  if (!id.node->devices[rail].record->present) return ENODEV;
  id.verbs = SharedContext(id.node->devices[rail]);
  if (id.verbs == nullptr) return errno;
  id.device = &id.node->devices[rail];
  id.port_num = kPort;
  id.route.addr.addr.ibaddr = {.sgid = RouteGid(id.node->arena.fabric(), *id.device->record),
                               .pkey = 0xffff};
  return 0;
}

int BindToAddress(CmId& id, const sockaddr* address) {
  if (!IsIp(address)) return EAFNOSUPPORT;
  if (id.device != nullptr) return EINVAL;
  if (const std::string text = IpText(address); text != "0.0.0.0" && text != "::") {
    const DeviceRecord* port = PortAt(*id.node, address, 0);
    if (port == nullptr || &id.node->arena.NodeOf(*port) != id.node->record) return EADDRNOTAVAIL;
    if (const int error = BindToRail(id, port->rail)) return error;
  }
  StoreAddress(address, id.route.addr.src_storage);
  return 0;
}

// Ends a step with an event, or with the call's own result if the id has no channel.
int Report(CmId& id, rdma_cm_event_type type, int error) {
  const rdma_cm_event event = {.id = &id, .event = type, .status = -error};
  if (id.channel == nullptr) {
    id.event = &(id.last_event = event);
    return MinusOneIf(error);
  }
  auto& channel = *static_cast<CmChannel*>(id.channel);
  const std::lock_guard lock(channel.mutex);
  channel.events.push_back(event);
  return eventfd_write(channel.fd, 1);
}

}  // namespace

extern "C" {

ibv_context** rdma_get_devices(int* count) {
  if (count != nullptr) *count = 0;
  Node* node = NodeWithDevice();
  if (node == nullptr) return nullptr;
  auto* list = new ibv_context*[kMaxRails + 1]();
  int found = 0;
  for (Device* device : node->PresentDevices()) {
    found += (list[found] = SharedContext(*device)) != nullptr;
  }
  if (count != nullptr) *count = found;
  return list;
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

rdma_event_channel* rdma_create_event_channel() {
  if (NodeWithDevice() == nullptr) return nullptr;
  Fd counter(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE));
  return counter ? new CmChannel{{counter.get()}, std::move(counter)} : nullptr;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  delete static_cast<CmChannel*>(channel);
}

int rdma_get_cm_event(rdma_event_channel* verbs, rdma_cm_event** event) {
  auto& channel = *static_cast<CmChannel*>(verbs);
  for (eventfd_t one; eventfd_read(channel.fd, &one) == 0;) {
    const std::lock_guard lock(channel.mutex);
    const rdma_cm_event next = channel.events.front();
    channel.events.pop_front();
    if (next.id == nullptr) continue;
    *event = new rdma_cm_event(next);
    return 0;
  }
  return -1;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  if (event == nullptr) return MinusOneIf(EINVAL);
  if (event != &static_cast<CmId*>(event->id)->last_event) delete event;
  return 0;
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space space) {
  Node* node = NodeWithDevice();
  if (node == nullptr) return -1;
  const bool datagrams = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
  *id = new CmId{{.channel = channel,
                  .context = context,
                  .ps = space,
                  .qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC},
                 node};
  return 0;
}

int rdma_destroy_id(rdma_cm_id* id) {
  if (auto* channel = static_cast<CmChannel*>(id->channel)) {
    const std::lock_guard lock(channel->mutex);
    for (rdma_cm_event& event : channel->events) {
      if (event.id == id) event.id = nullptr;
    }
  }
  delete static_cast<CmId*>(id);
  return 0;
}

void rdma_destroy_ep(rdma_cm_id* id) { rdma_destroy_id(id); }

int rdma_set_option(rdma_cm_id* id, int level, int name, void* value, size_t size) {
  if (level != RDMA_OPTION_ID || name != RDMA_OPTION_ID_TOS) return MinusOneIf(EOPNOTSUPP);
  if (size != sizeof(uint8_t)) return MinusOneIf(EINVAL);
  static_cast<CmId*>(id)->tos = *static_cast<uint8_t*>(value);
  return 0;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
  return MinusOneIf(BindToAddress(*static_cast<CmId*>(id), address));
}

int rdma_resolve_addr(rdma_cm_id* verbs, sockaddr* source, sockaddr* destination, int /*timeout*/) {
  auto& id = *static_cast<CmId*>(verbs);
  if (!IsIp(destination) || id.peer != nullptr) return MinusOneIf(EINVAL);
  if (id.device == nullptr && source != nullptr && source->sa_family != AF_UNSPEC) {
    if (const int error = BindToAddress(id, source)) return MinusOneIf(error);
  }
  const FabricRecord& fabric = id.node->arena.fabric();
  if (!fabric.ip) return Report(id, RDMA_CM_EVENT_ADDR_ERROR, ENODEV);
  const DeviceRecord* peer =
      PortAt(*id.node, destination, id.device != nullptr ? id.device->record->rail : 0);
  if (peer != nullptr && id.device == nullptr) {
    if (const int error = BindToRail(id, peer->rail)) return MinusOneIf(error);
    id.route.addr.src_sin = {AF_INET, 0, {htonl(id.device->record->ip)}};
  }
  if (peer == nullptr || !Linked(*id.device->record, *peer)) {
    return Report(id, RDMA_CM_EVENT_ADDR_ERROR, ETIMEDOUT);
  }
  id.peer = peer;
  StoreAddress(destination, id.route.addr.dst_storage);
  id.route.addr.addr.ibaddr.dgid = RouteGid(fabric, *peer);
  return Report(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(rdma_cm_id* verbs, int /*timeout*/) {
  constexpr uint8_t kExactly = 2, kRoceHopLimit = 64, kPacketLifetime = 18;
  auto& id = *static_cast<CmId*>(verbs);
  if (id.peer == nullptr || id.route.num_paths != 0) return MinusOneIf(EINVAL);
  const Arena& arena = id.node->arena;
  const DeviceRecord& own = *id.device->record;
  const bool roce = arena.fabric().link == Link::kRoce;
  // InfiniBand asks the subnet manager. RoCE answers from what it knows of its own port.
  if (!roce && !Linked(own, *id.peer)) return Report(id, RDMA_CM_EVENT_ROUTE_ERROR, ETIMEDOUT);
  const ibv_mtu mtu = id.node->record->mtu;
  id.path = {.dgid = id.route.addr.addr.ibaddr.dgid,
             .sgid = id.route.addr.addr.ibaddr.sgid,
             .dlid = htons(id.peer->lid),
             .slid = htons(own.lid),
             .hop_limit = roce ? kRoceHopLimit : uint8_t{0},
             .traffic_class = roce ? id.tos : uint8_t{0},
             .reversible = 1,
             .numb_path = 1,
             .pkey = 0xffff,
             .sl = static_cast<uint8_t>(roce ? id.tos >> 5 : 0),
             .mtu_selector = kExactly,
             .mtu = static_cast<uint8_t>(roce ? mtu : std::min(mtu, arena.NodeOf(*id.peer).mtu)),
             .rate_selector = kExactly,
             .rate = IBV_RATE_100_GBPS,
             .packet_life_time_selector = kExactly,
             .packet_life_time = kPacketLifetime};
  id.route.path_rec = &id.path;
  id.route.num_paths = 1;
  return Report(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

// Before a connection's exchange, Linux gives those of INIT whichever state is asked for.
int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attr, int* mask) {
  if (id->verbs == nullptr) return MinusOneIf(EINVAL);
  *attr = {.qp_state = attr->qp_state, .port_num = kPort};
  *mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  return 0;
}

// The port has the same place in both families.
__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return id->route.addr.dst_sin.sin_port; }

}  // extern "C"
}  // namespace softhca
