// The packets that endpoints exchange, in host byte order. docs/wire-protocol.md describes them.
//
//   kEager       Header, payload
//   kEagerAcked  Header, AckRequest, payload           the sender waits for a kAck
//   kRendezvous  Header, AckRequest, RemoteSegment...  the receiver reads them, then sends a kAck
//   kAck         Header                                `tag` is the cookie; `data` is 0 or an errno

#ifndef PROVIDER_PROTOCOL_PACKETS_H_
#define PROVIDER_PROTOCOL_PACKETS_H_

#include <cstdint>

#include "provider/channel/request.h"
#include "provider/common/address.h"

namespace xrcm::ofi {

enum class PacketKind : uint16_t { kEager, kEagerAcked, kRendezvous, kAck };

// Header::flags.
inline constexpr uint16_t kIsTagged = 1;
inline constexpr uint16_t kHasData = 2;
inline constexpr uint16_t kAckOnMatch = 4;  // Without it, a kEagerAcked is acked on arrival.

struct AckRequest {
  Address reply_to;  // The receiver's address vector need not have the sender.
  uint64_t cookie;   // Names the send, and is never 0.
};

struct RemoteSegment {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};

// The largest payload that travels in a packet. A longer message is a rendezvous.
inline constexpr size_t kEagerLimit = 16384;
// The largest payload of FI_INJECT.
inline constexpr size_t kInjectSize = 1024;

static_assert(sizeof(Header) == 32 && sizeof(AckRequest) == 72 && sizeof(RemoteSegment) == 24);
static_assert(sizeof(Header) + sizeof(AckRequest) + kEagerLimit <= kMaxPacketSize);
static_assert(sizeof(Header) + sizeof(AckRequest) + kMaxSegments * sizeof(RemoteSegment) <=
              PacketRequest::kMaxHeadSize);

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_PACKETS_H_
