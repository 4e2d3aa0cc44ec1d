#include "verbs_core/route.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "base/error.h"
#include "base/try.h"

namespace xrcm::verbs {
namespace {

using Clock = std::chrono::steady_clock;

sockaddr_storage ToSockaddr(const Ip& ip) {
  sockaddr_storage storage{};
  if (IsIpv4(ip)) {
    sockaddr_in v4{.sin_family = AF_INET};
    std::memcpy(&v4.sin_addr, &ip[ip.size() - sizeof(v4.sin_addr)], sizeof(v4.sin_addr));
    std::memcpy(&storage, &v4, sizeof(v4));
  } else {
    sockaddr_in6 v6{.sin6_family = AF_INET6};
    std::memcpy(&v6.sin6_addr, ip.data(), ip.size());
    std::memcpy(&storage, &v6, sizeof(v6));
  }
  return storage;
}

int MillisecondsTo(Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return std::clamp<int64_t>(left.count(), 1, INT32_MAX);
}

// 0 once the step that is under way has ended in `success`, else an errno.
int Await(rdma_event_channel* channel, rdma_cm_event_type success, Clock::time_point deadline) {
  pollfd readable{.fd = channel->fd, .events = POLLIN};
  int ready = 0;
  do {
    ready = poll(&readable, 1, MillisecondsTo(deadline));
  } while (ready < 0 && errno == EINTR);
  if (ready <= 0) return ready == 0 ? ETIMEDOUT : errno;

  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel, &event) != 0) return errno;
  const int code = event->event == success ? 0 : event->status < 0 ? -event->status : EHOSTUNREACH;
  rdma_ack_cm_event(event);
  return code;
}

// The error's message is only the step that failed.
Result<ibv_sa_path_rec> QueryRoute(const Ip& from, const Ip& to, uint8_t traffic_class,
                                   Clock::time_point deadline) {
  const std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel(
      rdma_create_event_channel(), rdma_destroy_event_channel);
  if (!channel) return Error{errno, "opening the connection manager (module rdma_ucm)"};
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP) != 0) {
    return Error{errno, "rdma_create_id"};
  }
  const std::unique_ptr<rdma_cm_id, int (*)(rdma_cm_id*)> owner(id, rdma_destroy_id);

  // The route's service level follows from it.
  if (traffic_class != 0 && rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                            sizeof(traffic_class)) != 0) {
    return Error{errno, "setting the traffic class"};
  }
  // The source pins the route to the rail's port.
  sockaddr_storage source = ToSockaddr(from), destination = ToSockaddr(to);
  int code = rdma_resolve_addr(id, reinterpret_cast<sockaddr*>(&source),
                               reinterpret_cast<sockaddr*>(&destination), MillisecondsTo(deadline))
                 ? errno
                 : Await(channel.get(), RDMA_CM_EVENT_ADDR_RESOLVED, deadline);
  if (code != 0) return Error{code, "resolving the address " + ToString(to)};
  code = rdma_resolve_route(id, MillisecondsTo(deadline))
             ? errno
             : Await(channel.get(), RDMA_CM_EVENT_ROUTE_RESOLVED, deadline);
  if (code == 0 && id->route.num_paths < 1) code = ENETUNREACH;
  if (code != 0) return Error{code, "resolving the route to " + ToString(to)};
  return id->route.path_rec[0];
}

Gid GidOf(const ibv_gid& raw) {
  Gid gid;
  std::copy_n(raw.raw, gid.size(), gid.begin());
  return gid;
}

}  // namespace

Result<Path> ResolvePath(const RailSpec& rail, const Port& local, const PortAddress& remote,
                         std::chrono::milliseconds timeout) {
  XRCM_ASSIGN_OR_RETURN(Path path, DirectPath(rail, local, remote));
  const PortAddress& here = local.address;
  if (!rail.resolve_routes || !here.ip || !remote.ip || IsIpv4(*here.ip) != IsIpv4(*remote.ip) ||
      here.gid == remote.gid) {
    return path;
  }

  const std::string what = "no path on " + DescribeEnds(local, remote) + ": ";
  const std::string advice =
      here.link == LinkKind::kRoce
          ? "Check that the two addresses reach each other, and the rail's gid_subnet"
          : "Check IPoIB between the two ports, or set resolve_routes = false for the rail";
  const Result<ibv_sa_path_rec> route =
      QueryRoute(*here.ip, *remote.ip, rail.traffic_class, Clock::now() + timeout);
  if (!route.ok()) return SystemError(route.code(), what + route.error().message, advice);
  // With two ports in one IP subnet, either may answer ARP for both addresses.
  if (GidOf(route->sgid) != here.gid || GidOf(route->dgid) != remote.gid) {
    return Error{ENETUNREACH, what + "the route to " + ToString(*remote.ip) +
                                  " joins other ports (" + ToString(GidOf(route->sgid)) + " -> " +
                                  ToString(GidOf(route->dgid)) + "). " + advice};
  }

  path.routed = true;
  path.ah_attr.sl = rail.sl.value_or(route->sl);
  // A switch on the way may have a smaller MTU than either port.
  if (route->mtu >= IBV_MTU_256 && route->mtu < path.mtu) {
    path.mtu = static_cast<ibv_mtu>(route->mtu);
  }
  if (here.link == LinkKind::kInfiniBand) {
    path.ah_attr.dlid = ntohs(route->dlid);  // A router's, if the peer is in another subnet.
    path.ah_attr.static_rate = route->rate;
  }
  return path;
}

}  // namespace xrcm::verbs
