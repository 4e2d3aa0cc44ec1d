// The work that a channel does for the protocol: sending a packet, or an RDMA read or write.
// Whoever submits a request owns it, and keeps it until its OnEnded. Used under the domain's lock.

#ifndef PROVIDER_CHANNEL_REQUEST_H_
#define PROVIDER_CHANNEL_REQUEST_H_

#include <cstdint>
#include <cstring>
#include <utility>

#include "provider/common/list.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

class Channel;
class SidePath;

// protocol/packets.h has the values, except for the one packet that is the channel's own.
enum class PacketKind : uint16_t;
inline constexpr auto kIntroductionKind = static_cast<PacketKind>(UINT16_MAX);

// The start of every packet. The channel fills in `source` and `sequence`.
struct Header {
  uint64_t source;  // The sender's Address::id.
  uint64_t tag;
  uint64_t data;
  uint32_t sequence;  // Counts the packets from this source to this receiver, from 1.
  PacketKind kind;
  uint16_t flags;
};

// Tells a receiver whose packets follow. It has no sequence number, since a repeat does no harm.
// Its header's `tag` has the number of the sender's rails, and in its high half their names' hash.
// The low half of `data` counts the packets that the sender has given up, from `sequence` on, and
// the high half is the number of the last that was delivered. `flags` is the set of the receiver's
// rails that have just failed the sender.
struct Introduction {
  Header header;
  Address address;
};

// Which of a channel's queues a request waits in.
enum class Lane : uint8_t {
  kMessage,  // The application's messages.
  kControl,  // What a peer is waiting for: acks and reads. These go ahead of messages.
};

class Request : public RailRequest {
 public:
  enum class Type : uint8_t { kPacket, kRead, kWrite, kIntroduction, kProbe };

  // Never called from within Submit. It may submit.
  virtual void OnEnded(const Failure& failure) = 0;

  // The replay rule: whether the request may be posted again when it may already have taken effect.
  // If not, it fails instead. There is no default, so that a new type does not compile without one.
  bool IsSafeToReplay() const {
    switch (type) {
      case Type::kPacket:  // The receiver knows a repeat by its sequence number.
      case Type::kRead:    // The sender does not change its buffer until the read is acked.
      case Type::kWrite:   // Nothing is ordered after a write until it has ended.
      case Type::kIntroduction:
      case Type::kProbe:
        return true;
    }
    return false;
  }

  bool needs_receive_buffer() const { return type == Type::kPacket || type == Type::kIntroduction; }

  Type type;
  const Lane lane;
  bool delays_close = true;  // Whether closing the endpoint waits for it.
  void* context = nullptr;   // What a cancel goes by.

  // These are the channel's.
  bool was_posted = false;
  Channel* channel = nullptr;
  SidePath* side = nullptr;  // While it is in flight on one.
  Link<Request> link;

 protected:
  Request(Type request_type, Lane request_lane) : type(request_type), lane(request_lane) {}
  ~Request() = default;
};

// A packet is its head, which is stored here, followed by `tail`, which is borrowed.
class PacketRequest : public Request {
 public:
  static constexpr size_t kMaxHeadSize = 200;

  // Starts a new packet.
  void SetHeader(const Header& header) {
    head_.header = header;
    head_size_ = sizeof(header);
    tail.Clear();
  }
  // Gives the next `size` bytes of the head to fill in.
  char* ExtendHead(size_t size) {
    return reinterpret_cast<char*>(&head_) + std::exchange(head_size_, head_size_ + size);
  }
  template <typename T>
  void AppendToHead(const T& part) {
    std::memcpy(ExtendHead(sizeof(part)), &part, sizeof(part));
  }

  Header& header() { return head_.header; }
  Bytes head() const { return {reinterpret_cast<const char*>(&head_), head_size_}; }

  IoVector tail;

 protected:
  explicit PacketRequest(Lane request_lane) : Request(Type::kPacket, request_lane) {}
  ~PacketRequest() = default;

 private:
  struct {
    Header header;
    char rest[kMaxHeadSize - sizeof(Header)];
  } head_;
  size_t head_size_ = 0;
};

static_assert(PacketRequest::kMaxHeadSize >= kMaxInlineSize);

// An RDMA read or write, as `type` says. It ends with FI_ENOKEY if the channel's rail needs a key
// that it lacks, and with FI_EIO if the peer refuses it.
class TransferRequest : public Request {
 public:
  char* local = nullptr;
  uint32_t size = 0;
  // Covers `local`. The local rail needs none, and no rail does up to kMaxBouncedSize.
  Region region;
  uint64_t remote_address = 0;  // With the remote region's offset.
  RemoteKeys remote_keys;
  // The channel may split it over its rails. It then keeps no order with other requests.
  bool may_stripe = false;
  // A stripe goes by the keys of the whole transfer, whose owner may take them away.
  const TransferRequest* whole = nullptr;

 protected:
  TransferRequest() : Request(Type::kRead, Lane::kControl) {}
  ~TransferRequest() = default;
};

// An introduction or a probe. The channel posts these for itself, and they never join its backlog.
class OwnRequest : public Request {
 public:
  OwnRequest(Type request_type, Channel& owner) : Request(request_type, Lane::kControl) {
    delays_close = false;
    channel = &owner;
  }
  virtual ~OwnRequest() = default;
  void OnEnded(const Failure&) override {}

  bool due = false;  // It is to be posted.
};

using RequestList = List<Request, &Request::link>;

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_REQUEST_H_
