// What is known of a port, and the path between two ports. Plain values, no verbs calls.
#ifndef VERBS_CORE_PATH_H_
#define VERBS_CORE_PATH_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <string>

#include "verbs_core/address.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

enum class LinkKind : uint8_t { kInfiniBand, kRoce };

// "InfiniBand" or "RoCE".
const char* ToString(LinkKind link);

constexpr int MtuBytes(ibv_mtu mtu) { return 128 << mtu; }

// The facts that a peer needs. All of them travel in the handshake.
struct PortAddress {
  LinkKind link = LinkKind::kInfiniBand;
  uint16_t lid = 0;  // 0 on RoCE.
  Gid gid{};
  std::optional<Ip> ip;  // The GID itself on RoCE, the IPoIB address on InfiniBand.
  uint16_t pkey = 0xffff;
  ibv_mtu mtu = IBV_MTU_1024;
  // RDMA reads and atomics in flight on one QP, as its requester and as its responder.
  uint8_t max_rd_atomic = 0;
  uint8_t max_dest_rd_atomic = 0;
  // Some virtual functions cannot be reached by LID alone.
  bool needs_grh = false;

  friend bool operator==(const PortAddress&, const PortAddress&) = default;
};

// A local port, as one rail uses it.
struct Port {
  std::string device;
  uint8_t number = 0;
  ibv_port_state state = IBV_PORT_NOP;
  uint8_t gid_index = 0;
  uint16_t pkey_index = 0;
  PortAddress address;
  int max_qp = 0;  // As the device states it; it may run out sooner.
  bool xrc = false;
  bool atomics = false;

  bool active() const { return state == IBV_PORT_ACTIVE; }
  // "mlx5_0/1".
  std::string name() const { return device + "/" + std::to_string(number); }

  friend bool operator==(const Port&, const Port&) = default;
};

// All that a QP on the local port needs to reach the remote one.
struct Path {
  ibv_ah_attr ah_attr{};  // Holds the local port's number.
  ibv_mtu mtu = IBV_MTU_1024;
  uint16_t pkey_index = 0;
  // Each is the smaller of what the requester can issue and what the responder can serve.
  uint8_t max_rd_atomic = 0;
  uint8_t max_dest_rd_atomic = 0;
  // Whether librdmacm supplied the route.
  bool routed = false;
};

// The path that the two addresses imply. ENETUNREACH if the ports cannot talk to each other, and
// EINVAL if `remote`, which a peer supplied, is not the address of a port.
Result<Path> DirectPath(const RailSpec& rail, const Port& local, const PortAddress& remote);

// For messages: "mlx5_0/1 (GID 3, 10.0.1.3 -> 10.0.2.7)", with the LIDs too on InfiniBand.
std::string DescribeEnds(const Port& local, const PortAddress& remote);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_PATH_H_
