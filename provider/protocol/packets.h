// The packets that endpoints exchange, in host byte order. docs/wire-protocol.md describes them.
//
// The first three are messages. In the others, Header::tag is the cookie of a send.
//
//   Kind         After the Header      Header::data
//   kEager       payload
//   kEagerAcked  AckRequest, payload
//   kRendezvous  AckRequest, Envelope
//   kAck                               0 or an errno
//   kPull        PullRequest, RailSet  the offset of the first byte needed
//   kOffer       RemoteSegment         that offset
//   kData        payload               the offset of these bytes
//   kAbort
//   kThrottle                          1 to keep payloads back, 0 to send them

#ifndef PROVIDER_PROTOCOL_PACKETS_H_
#define PROVIDER_PROTOCOL_PACKETS_H_

#include <cstdint>
#include <cstring>

#include "provider/channel/request.h"
#include "provider/common/address.h"

namespace xrcm::ofi {

enum class PacketKind : uint16_t {
  kEager,
  kEagerAcked,
  kRendezvous,
  kAck,
  kPull,
  kOffer,
  kData,
  kAbort,
  kThrottle,
  kRmaRequest,  // rma_packets.h has these two.
  kRmaReply,
};

// Header::flags.
inline constexpr uint16_t kIsTagged = 1;
inline constexpr uint16_t kHasData = 2;
inline constexpr uint16_t kAckOnMatch = 4;  // Without it, a kEagerAcked is acked on arrival.
inline constexpr uint16_t kWantsCopy = 8;   // A kPull that must be answered with kData.
inline constexpr uint16_t kEndsBatch =
    16;  // The last kData for a kPull, or kRmaRequest of its operation.
inline constexpr uint16_t kAsksForKeys = 32;  // In a kRmaReply: it has the keys.

struct AckRequest {
  uint64_t cookie;  // Names the send, and is never 0.
};

// A piece of the sender's buffer that its receiver may read. Over the local rail it has no keys.
struct RemoteSegment {
  uint64_t address;
  uint64_t size;
  RemoteKeys keys;
};

// Describes a payload that stays with its sender until a receive matches it.
struct Envelope {
  uint64_t size;
  RemoteSegment first_piece;  // Empty if the sender has registered none.
};

struct PullRequest {
  uint64_t size;  // All that the receiver still needs.
};

// The largest payload that travels in one packet. A longer message is a rendezvous.
inline constexpr size_t kEagerLimit = 16384;
// The largest payload of FI_INJECT.
inline constexpr size_t kInjectSize = 1024;

static_assert(sizeof(Header) == 32 && sizeof(Envelope) == 64);
static_assert(sizeof(Header) + sizeof(AckRequest) + kEagerLimit <= kMaxPacketSize);

// Takes a `T` off the front of a packet's body. False if the body is too short.
template <typename T>
bool TakePart(Bytes& body, T& part) {
  if (body.size() < sizeof(part)) return false;
  std::memcpy(&part, body.data(), sizeof(part));
  body = body.subspan(sizeof(part));
  return true;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_PACKETS_H_
