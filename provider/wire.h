// The packets that endpoints send to each other's queue, in host byte order.
//
//   kEager       Header, payload
//   kAnswered    Header, Request, payload        the sender waits for a kDone
//   kRendezvous  Header, Request, RemoteSegment… the receiver reads them, then sends a kDone
//   kDone        Header

#ifndef PROVIDER_WIRE_H_
#define PROVIDER_WIRE_H_

#include <rdma/fabric.h>

#include <cstdint>

#include "provider/address.h"
#include "provider/buffers.h"

namespace xrcm::ofi {

inline constexpr uint32_t kProtocol = FI_PROV_SPECIFIC | 0x787263;  // "xrc"
inline constexpr uint32_t kProtocolVersion = 1;

enum class PacketKind : uint16_t { kEager, kAnswered, kRendezvous, kDone };

// Header::flags.
inline constexpr uint16_t kIsTagged = 1;
inline constexpr uint16_t kHasData = 2;
inline constexpr uint16_t kAnswerOnMatch = 4;  // Else a kAnswered is answered on arrival.

struct Header {
  uint64_t source;  // The sender's Address::id.
  uint64_t tag;     // In a kDone, the Request::cookie.
  uint64_t data;    // In a kDone, 0 or the receiver's errno.
  // Rises with each packet from this source to this receiver. A packet whose fate is unknown is
  // sent again, and the receiver drops what it has seen.
  uint32_t sequence;
  PacketKind kind;
  uint16_t flags;
};

struct Request {
  Address reply_to;  // The receiver's address vector need not have the sender.
  uint64_t cookie;
};

struct RemoteSegment {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};

// What an endpoint publishes with its queue, so that a sender knows whom it has found.
struct Greeting {
  uint32_t protocol = kProtocol;
  uint32_t version = kProtocolVersion;
  uint64_t id = 0;
};

inline constexpr size_t kEagerLimit = 16384;
inline constexpr size_t kPacketSize = kEagerLimit + 128;
static_assert(sizeof(Header) + sizeof(Request) + kEagerLimit <= kPacketSize);

}  // namespace xrcm::ofi

#endif  // PROVIDER_WIRE_H_
