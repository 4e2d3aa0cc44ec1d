// What librdmacm's calls and the broker's connection manager say to each other. Plain values.

#ifndef SIM_SOFTHCA_COMMON_CM_WIRE_H_
#define SIM_SOFTHCA_COMMON_CM_WIRE_H_

#include <netinet/in.h>
#include <rdma/rdma_cma.h>

#include <cstdint>
#include <cstring>

namespace softhca {

// The room for private data in each of InfiniBand's messages. A receiver is given all of it. A
// request loses 36 bytes to the IP addresses. A lookup is the exchange of the datagram port spaces
// (SIDR), which asks for a QP number and leaves no connection.
inline constexpr uint8_t kRequestRoom = 56;
inline constexpr uint8_t kReplyRoom = 196;
inline constexpr uint8_t kRejectRoom = 148;
inline constexpr uint8_t kLookupRoom = 180;
inline constexpr uint8_t kLookupReplyRoom = 136;

// The status of RDMA_CM_EVENT_REJECTED.
enum RejectReason : uint8_t {
  kRejectTimeout = 4,
  kRejectNoListener = 8,
  kRejectStale = 10,
  kRejectByProgram = 28,
  kRejectVendorOption = 35,
};

// 4.096 us times two to these powers. The first is OpenSM's default, and the second is what Linux
// derives from it for a QP.
inline constexpr uint8_t kPacketLifetime = 18;
inline constexpr uint8_t kAckTimeout = 19;

// An IPv4 or IPv6 address with a port, which has the same place in both families.
union CmAddress {
  // `address` must be of one of those families.
  static CmAddress Of(const sockaddr* address) {
    CmAddress copy = {};
    std::memcpy(&copy, address, address->sa_family == AF_INET ? sizeof(v4) : sizeof(v6));
    return copy;
  }

  sa_family_t family() const { return v6.sin6_family; }
  uint16_t port() const { return ntohs(v6.sin6_port); }
  void SetPort(uint16_t port) { v6.sin6_port = htons(port); }

  // Linux treats the loopback address like the wildcard.
  bool IsAny() const {
    if (family() == AF_INET) {
      return v4.sin_addr.s_addr == INADDR_ANY || v4.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    }
    return IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr) || IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
  }

  bool HasIpOf(const CmAddress& other) const {
    if (family() != other.family()) return false;
    return family() == AF_INET ? v4.sin_addr.s_addr == other.v4.sin_addr.s_addr
                               : IN6_ARE_ADDR_EQUAL(&v6.sin6_addr, &other.v6.sin6_addr);
  }

  sockaddr_in6 v6;
  sockaddr_in v4;
};

// What one end tells the other, from its own point of view.
struct CmOffer {
  uint32_t qpn;
  uint32_t psn;  // The first that this end expects.
  uint8_t responder_resources;
  uint8_t initiator_depth;
  uint8_t flow_control;
  uint8_t retry_count;
  uint8_t rnr_retry_count;
  uint8_t srq;
  uint8_t mtu;
  uint8_t tos;
  uint8_t private_length;
  uint8_t private_data[kReplyRoom];
};

inline constexpr int kNoRail = -1;

// The arguments of a command, and also what an event channel carries.
struct CmMessage {
  uint32_t handle;  // Of the id. A connection request is an event of its listener.
  uint32_t child;   // The id that a connection request has made.
  rdma_cm_event_type type;
  int status;
  rdma_port_space space;
  ibv_qp_type qp_type;
  bool reuses_address;
  bool one_family;
  int rail;
  int peer_node;
  CmAddress local;
  CmAddress remote;
  CmOffer offer;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_COMMON_CM_WIRE_H_
