// The two packets of a one-sided operation that the target's CPU serves, in host byte order.
// docs/wire-protocol.md describes them. In both, Header::tag is the request's cookie.
//
//   Kind         After the Header                         Header::data
//   kRmaRequest  RmaRequest; bytes, or operands, compares remote CQ data
//   kRmaReply    RemoteKeys if asked for; bytes           an RmaOutcome

#ifndef PROVIDER_PROTOCOL_RMA_PACKETS_H_
#define PROVIDER_PROTOCOL_RMA_PACKETS_H_

#include "provider/protocol/packets.h"

namespace xrcm::ofi {

// The most that one request carries, or brings back.
inline constexpr size_t kMaxServedSize = kEagerLimit;

// One piece of an operation. Each names the operation's whole range, so all are refused or none.
struct RmaRequest {
  uint64_t key;
  uint64_t address;
  uint64_t total_size;
  uint64_t offset;
  uint32_t size;
  uint8_t wants_result;  // It is a read, or an atomic that fetches.
  uint8_t is_atomic;
  uint8_t datatype;
  uint8_t op;
};

// A *key query* is a request of no bytes that only asks for a region's rkeys. Its cookie is the
// region's key with this bit set, which no other cookie and no RegionKey has.
inline constexpr uint64_t kKeyQueryBit = uint64_t{1} << 63;

enum class RmaOutcome : uint64_t { kDone, kUnknownKey, kOutOfRange, kNoRight, kMalformed };

static_assert(sizeof(Header) + sizeof(RmaRequest) + kMaxServedSize <= kMaxPacketSize);
static_assert(sizeof(Header) + sizeof(RemoteKeys) + kMaxServedSize <= kMaxPacketSize);

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RMA_PACKETS_H_
