// A rail is one way for an endpoint to reach its peers: it sends packets, reads and writes remote
// memory, and gives a verdict on each such request. An endpoint owns its rails, and uses them under
// the domain's lock. No call blocks.
//
// Every rail promises this for the requests to one peer:
//   1. They take effect in the order of their posts, and get their verdicts in that order.
//   2. If a packet is lost, so are all that were in flight behind it.
//   3. After a verdict other than kDelivered, posts are refused until every request that was in
//      flight has had its verdict. So what is posted again keeps its order.
//   4. A packet that is kDelivered will be passed on by the receiver's rail, though perhaps after
//      one that was sent later over another rail. Once the receiver's rail has said that the sender
//      is gone, it passes the packet on before it next polls empty.
// A packet whose verdict is kUnknown may still arrive, even much later, but not after its sender is
// known to be gone.

#ifndef PROVIDER_RAIL_RAIL_H_
#define PROVIDER_RAIL_RAIL_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "provider/common/address.h"
#include "provider/common/counters.h"
#include "provider/common/failure.h"
#include "provider/common/io_vector.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

inline constexpr uint32_t kProtocol = FI_PROV_SPECIFIC | 0x787263;  // "xrc"
inline constexpr uint32_t kProtocolVersion = 2;

inline constexpr size_t kPacketHeaderSize = 32;
inline constexpr size_t kMaxPacketSize = 16384 + 128;
// A packet of up to this size, given in one piece, needs no bounce buffer.
inline constexpr size_t kMaxInlineSize = 192;
// The longest read or write whose local buffer need not be registered.
inline constexpr size_t kMaxBouncedSize = 16384;

// A rail's handle for one peer. The caller keeps it, and only the rail looks inside.
struct Route {
  void* handle = nullptr;
};

// What the caller passes with a post, and gets back with the verdict.
struct RailRequest {
  // These two are for the rail's use while the request is in flight.
  PacketBuffer bounce;
  std::span<char> bounced_read;  // Where the bytes in `bounce` belong, once they are delivered.
  // The packet needs an answer even if its receiver is not polling.
  bool wakes_peer = false;
};

// One RDMA read or write.
struct Extent {
  char* local = nullptr;
  uint64_t remote_address = 0;
  uint32_t size = 0;
  uint32_t rkey = 0;
  std::optional<uint32_t> lkey;  // Without one, the rail copies through a bounce buffer.
};

// What raises the event that ArmWakeUp asks for. Each includes those before it.
enum class WakeOn {
  kNothing,
  // A request that fails, or a packet that has `wakes_peer`. On the local rail also the end of a
  // read, and a writer that has no room.
  kUrgentWork,
  kAnyWork,  // Any verdict or packet.
};

// The answer to a connect or a post. For the last three, Rail::last_failure has the cause.
enum class RailStatus {
  kOk,
  kBusy,      // Poll, and try again.
  kLinkDown,  // It may work after a while, or on another rail.
  kPeerGone,  // The peer is not on this rail. If it has no other, it has ended.
  kFailed,    // This attempt to reach the peer is over.
};

// What became of a request that was posted.
enum class Verdict {
  kDelivered,
  kPeerGone,
  kRejected,      // The peer refused it, as for a bad key.
  kNotDelivered,  // It had no effect.
  kUnknown,       // It may or may not have taken effect.
  kCut,           // Likewise, but Rail::Cut ended it. The fabric did not fail.
};

// The routes to one node share a queue. A packet at its head waits there for as long as its
// receiver has no buffer, and *blocks* what is behind it.
enum class Blocking {
  kNothing,      // The route has no packet at the head.
  kOwnRequests,  // It has, and no other route has a request in the queue.
  kOtherRoutes,
};

// The far end of a route.
struct PeerRail {
  RailId id;                // The peer's keys for this rail are under this.
  uint8_t rail_count = 1;   // How many rails the peer has.
  uint8_t unused = 0;       // This struct is sent in a greeting, so it has no hidden padding.
  uint32_t names_hash = 0;  // Of its rails' names, if it has several. See rail_names.h.
};

// How an endpoint with several rails should use one of them.
struct RailRole {
  uint32_t preference = 0;  // Lower is better.
  bool stripes = false;     // Large transfers are split over the rails. The same for all of them.
  std::string_view name;    // The same on all nodes. It lasts as long as the rail.
};

// One of several rails may close, as when its device goes, and open again with a new generation in
// its `rail_id`. Requests in flight still get their verdicts. Meanwhile Connect gives kLinkDown and
// Watch kFailed. The routes from before take no more posts, and count as IsPeerGone.
class Rail : public MemoryDevice {
 public:
  // Called from Poll and TakeEvents only. It may post.
  class Listener {
   public:
    // The bytes last for the call.
    virtual void OnPacket(Bytes packet) = 0;
    virtual void OnDelivered(RailRequest& request) = 0;
    // Any other verdict. `detail` is the device's word for it.
    virtual void OnUndelivered(RailRequest& request, Verdict verdict, const char* detail) = 0;
    // A peer to which a route was connected, or that was watched, has left this rail.
    virtual void OnPeerGone(uint64_t peer_id) = 0;
    // Some calls of OnPeerGone may have been left out: ask IsPeerGone of each route.
    virtual void OnEventsMissed() = 0;
    // A rail that was closed is open again, and may have peers that the others lack.
    virtual void OnRailReopened() {}
    // Nothing will arrive any more, on any rail. Requests in flight still get their verdicts.
    virtual void OnBroken(const Failure& failure) = 0;

   protected:
    ~Listener() = default;
  };

  virtual ~Rail() = default;

  // The endpoint's own.
  virtual const Address& address() const = 0;
  virtual RailRole role() const { return {}; }
  // Lets the daemon read the endpoint's counters, until this rail is lost. False if it cannot.
  virtual bool ShareCounters(xrcm_counters&) { return false; }

  // Call it until it gives kOk, and then post. Whatever it gives, the route may need a Release.
  virtual RailStatus Connect(const Address& peer, Route& route) = 0;
  // The route must have nothing in flight. It can be connected again.
  virtual void Release(Route& route) = 0;
  virtual bool IsPeerGone(Route route) const = 0;
  // For a route that Connect has just given kOk for.
  virtual PeerRail PeerRailOf(Route) const { return {}; }

  // Like Connect and Release, for a route that takes no posts and costs no connection. It is only
  // for OnPeerGone and IsPeerGone.
  virtual RailStatus Watch(const Address& peer, Route& route) = 0;
  virtual void Unwatch(Route& route) = 0;
  // Like Watch, for a service name. With kOk, `address` has become that of the endpoint. If there
  // is none yet, it can `wait` for one, up to the timeout. Only a rail with a directory offers
  // this.
  virtual RailStatus LookUpService(Address& /*address*/, bool /*wait*/, Route&) {
    return RailStatus::kFailed;
  }

  // These two take a route that has requests in flight.
  virtual Blocking FindBlocking(Route route) = 0;
  // Ends with kCut all that is in the route's queue, for other routes too. False if it could not.
  virtual bool Cut(Route route) = 0;

  // The packet is `head` and then `tail`. Both are copied before the call returns.
  virtual RailStatus PostSend(Route route, Bytes head, const IoVector& tail,
                              RailRequest& request) = 0;
  // Delivers a packet before it returns, so there is no request and no verdict. The packet does not
  // wake its receiver as `wakes_peer` would. False if the rail cannot, or not now: post it then.
  virtual bool TryDeliver(Route, std::span<const char, kPacketHeaderSize>, Bytes /*body*/) {
    return false;
  }
  virtual RailStatus PostRead(Route route, const Extent& extent, RailRequest& request) = 0;
  // Delivered means that the bytes are in the peer's memory.
  virtual RailStatus PostWrite(Route route, const Extent& extent, RailRequest& request) = 0;
  // A request that does nothing. The peer needs no receive buffer or CPU time for its delivery.
  virtual RailStatus PostProbe(Route route, RailRequest& request) = 0;
  virtual const Failure& last_failure() const = 0;

  // Passes on packets and verdicts. False if it polled empty, and has no reason to be polled again
  // before an event comes.
  virtual bool Poll(Listener& listener) = 0;

  // One is readable when the rail needs attention although nobody polls it: a peer has gone, the
  // receive buffers are running low, a connection needs work, or an armed wake-up has come. Call
  // TakeEvents then, and Poll until that gives false. They may stay readable after OnBroken.
  virtual std::vector<int> event_fds() const = 0;
  // Asks for one event at the next such work. Poll afterwards, for what came before.
  virtual void ArmWakeUp(WakeOn work) = 0;
  // The most that has been asked for since TakeEvents last found that event.
  virtual WakeOn armed_for() const = 0;
  virtual void TakeEvents(Listener& listener) = 0;

  // Ends the requests in flight without a verdict, so that their memory can be deregistered. After
  // this, only destroy the rail. The local rail may still be polled.
  virtual void StopTraffic() = 0;
};

struct RailOptions {
  size_t receive_buffers = 0;
  std::chrono::milliseconds timeout{0};  // For reaching a peer.
  uint32_t service = 0;  // The rank to publish under, or 0 for any. FI_EADDRINUSE if it is taken.
};

// Whether a probe or an open failed only because the port is down, or has no address yet.
inline bool IsPortOutage(const Failure& failure) {
  return failure.code == ENETDOWN || failure.code == EADDRNOTAVAIL;
}

// The rails of one endpoint. They all have its address.
struct Rails {
  // Calls `visit` with each.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (const std::unique_ptr<Rail>& rail : fabric) visit(*rail);
    if (local) visit(*local);
  }

  std::vector<std::unique_ptr<Rail>> fabric;  // Through the adapters. At least one.
  // To the endpoints of this node, if there is one. It needs no registration and no keys.
  std::unique_ptr<Rail> local;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
};

// How the provider gets rails. Any thread may call these, and each may block.
struct RailDriver {
  // Whether `open` could work. It leaves nothing open, and no thread running. `own` gets this
  // node's name and the protocol's version.
  Failure (*probe)(const RailOptions& options, Address& own);
  // Fills in `fabric`, and may replace `counters`.
  Failure (*open)(const RailOptions& options, Rails& rails);
  // Then fills in `local`. It may be null.
  Failure (*open_local)(const RailOptions& options, Rails& rails);
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_RAIL_H_
