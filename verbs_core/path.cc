#include "verbs_core/path.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>

namespace xrcm::verbs {
namespace {

// IP's usual time to live. On RoCE the kernel replaces it with the route's.
constexpr uint8_t kHopLimit = 64;
constexpr uint16_t kFirstMulticastLid = 0xc000;
constexpr uint16_t kFullMember = 0x8000;

std::string Hex(uint16_t pkey) {
  char text[sizeof("0xffff")];
  std::snprintf(text, sizeof(text), "0x%04x", pkey);
  return text;
}

bool SameIbSubnet(const Gid& a, const Gid& b) {
  return std::equal(a.begin(), a.begin() + 8, b.begin());
}

// Why the two ports cannot exchange packets, or "" if nothing here says so.
std::string Mismatch(const PortAddress& here, const PortAddress& there) {
  if (here.link != there.link) {
    return std::string("this port is ") + ToString(here.link) + " and the peer's is " +
           ToString(there.link) + ". Give the rail ports of one kind";
  }
  if (here.link == LinkKind::kRoce && IsIpv4(here.gid) != IsIpv4(there.gid)) {
    return "one GID is IPv4 and the other IPv6. Set the rail's gid_subnet";
  }
  if (((here.pkey ^ there.pkey) & ~kFullMember) != 0) {
    return "the ports are in different partitions (" + Hex(here.pkey) + " and " + Hex(there.pkey) +
           "). Set the rail's pkey";
  }
  if (((here.pkey | there.pkey) & kFullMember) == 0) {
    return "both ports are limited members of partition " + Hex(here.pkey) +
           ". Set the rail's pkey to one in which they are full members";
  }
  return "";
}

}  // namespace

const char* ToString(LinkKind link) { return link == LinkKind::kRoce ? "RoCE" : "InfiniBand"; }

std::string DescribeEnds(const Port& local, const PortAddress& remote) {
  std::string text = local.name() + " (GID " + std::to_string(local.gid_index) + ", " +
                     ToString(local.address.gid) + " -> " + ToString(remote.gid);
  if (local.address.link == LinkKind::kInfiniBand) {
    text += ", LID " + std::to_string(local.address.lid) + " -> " + std::to_string(remote.lid);
  }
  return text + ")";
}

Result<Path> DirectPath(const RailSpec& rail, const Port& local, const PortAddress& remote) {
  const auto refuse = [&](int code, const std::string& why) {
    return Error{code, "no path on " + DescribeEnds(local, remote) + ": " + why};
  };
  const PortAddress& here = local.address;
  if (const std::string why = Mismatch(here, remote); !why.empty()) return refuse(ENETUNREACH, why);
  if (remote.mtu < IBV_MTU_256 || remote.mtu > IBV_MTU_4096) {
    return refuse(EINVAL, "the peer states no valid MTU");
  }
  const bool roce = here.link == LinkKind::kRoce;
  if (!roce && (remote.lid == 0 || remote.lid >= kFirstMulticastLid)) {
    return refuse(EINVAL, "the peer states no unicast LID");
  }

  Path path{
      .ah_attr = {.dlid = roce ? uint16_t{0} : remote.lid,
                  .sl = rail.sl.value_or(0),
                  .port_num = local.number},
      .mtu = std::min(here.mtu, remote.mtu),
      .pkey_index = local.pkey_index,
      .max_rd_atomic = std::min(here.max_rd_atomic, remote.max_dest_rd_atomic),
      .max_dest_rd_atomic = std::min(here.max_dest_rd_atomic, remote.max_rd_atomic),
  };
  if (roce || here.needs_grh || remote.needs_grh || !SameIbSubnet(here.gid, remote.gid)) {
    path.ah_attr.is_global = 1;
    // The flow label stays 0: the driver then derives one from the two QP numbers, which spreads
    // a node's connections over the equal-cost routes of a RoCE network.
    path.ah_attr.grh = {
        .sgid_index = local.gid_index, .hop_limit = kHopLimit, .traffic_class = rail.traffic_class};
    std::copy(remote.gid.begin(), remote.gid.end(), path.ah_attr.grh.dgid.raw);
  }
  return path;
}

}  // namespace xrcm::verbs
