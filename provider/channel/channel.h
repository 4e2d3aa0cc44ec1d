// An endpoint's link with one peer. It numbers packets, connects on first use, posts again what a
// rail did not deliver, moves to another rail when one fails, and decides when the peer cannot be
// reached. The ChannelTable owns it. Used under the domain's lock.
//
// A channel has requests in flight on only one rail at a time. A packet can therefore arrive only
// after each earlier one has arrived or has been given up, which ReorderBuffer relies on.

#ifndef PROVIDER_CHANNEL_CHANNEL_H_
#define PROVIDER_CHANNEL_CHANNEL_H_

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "provider/channel/backlog.h"
#include "provider/channel/peer_watch.h"
#include "provider/channel/reorder_buffer.h"
#include "provider/channel/request.h"
#include "provider/channel/stall_guard.h"

namespace xrcm::ofi {

using TimePoint = std::chrono::steady_clock::time_point;

// A *tick* is the channels' timer. These are the times between two ticks.
inline constexpr std::chrono::milliseconds kTickWhileSending(100);
inline constexpr std::chrono::milliseconds kNoTicks = std::chrono::milliseconds::max();

struct ChannelOptions {
  // At least one. They all have the endpoint's address, and accept the same memory keys.
  std::vector<Rail*> rails;
  Rail* local_rail = nullptr;  // For peers on this node, if it is not null.
  std::function<TimePoint()> clock;
  std::chrono::milliseconds timeout{0};  // How long a peer may stay out of reach.
  // The latest peers to have gone keep their channels, so that a send to one fails at once.
  size_t remembered_gone_peers = 16;
};

struct ChannelContext;

class Channel {
 public:
  Channel(ChannelContext& context, uint64_t peer_id);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  // For the protocol.

  // The table sets it before the protocol sees a packet or can submit one.
  const Address& address() const { return address_; }
  void SetAddress(const Address& address);
  // Whether it uses the local rail. It leaves that for good if it cannot connect there.
  bool is_local() const { return rail_ == local_rail_; }
  // Once the peer is gone, it stays so, and `failure` says why.
  bool gone() const { return gone_; }
  const Failure& failure() const { return failure_; }
  size_t waiting_messages() const { return backlog_.messages(); }

  // The rails on which a transfer's local region should be registered.
  RailSet transfer_rails() const { return SetOf(rail_->rail_id()); }

  // Any failure comes later, through the request's OnEnded.
  void Submit(PacketRequest& packet);
  // A short cut for a local peer: the packet is delivered when this returns. If false, Submit it.
  bool TryDeliver(Header header, Bytes body);
  void Submit(TransferRequest& transfer);

  // These count the answers that the protocol awaits from the peer. While there are any, the
  // channel probes a silent peer, so that one that is out of reach fails at the timeout.
  void BeginWaitForPeer() {
    if (awaited_answers_++ == 0) RequestProbeTicks();
  }
  void EndWaitForPeer() { --awaited_answers_; }

  // Calls `visit` with each PacketRequest of the message lane that has never been posted, oldest
  // first. It may rewrite the packet, but must not submit or cancel.
  template <typename Visit>
  void ForEachUnpostedMessage(const Visit& visit) {
    backlog_.ForEachUnpostedMessage(visit);
  }

  // Whether the protocol still points to this channel.
  virtual bool IsReferenced() const { return true; }

  // For the table.

  ReorderBuffer& arrivals() { return arrivals_; }

  // A peer that sends is running, so a channel that is held back tries again at once.
  void NotePacketFromPeer() {
    if (stall_guard_.holds_back()) [[unlikely]]
      paused_until_.reset();
  }
  // Makes sure that the channel hears of its peer's end, even if it is not connected.
  void WatchPeer();
  // Whether the table may destroy it, once the protocol no longer points to it.
  bool is_finished() const { return gone_ && !waiting_ && in_flight_ == 0; }
  void StopTicks();

  void OnDelivered(Request& request);
  void OnUndelivered(Request& request, Verdict verdict, const char* detail);
  void MarkFailed(int code, const std::string& reason);
  void MarkGone(int code = FI_EHOSTUNREACH, const std::string& reason = kPeerEnded);
  void CheckWhetherGone();
  // Ends with FI_ECANCELED a message that has this context and has never been posted, if any.
  bool CancelMessage(const void* context);

  bool has_backlog() const { return !backlog_.empty(); }
  // Whether the channel has failed, and every request that was in flight has come back.
  bool has_failure_to_report() const { return failure_unreported_ && in_flight_ == 0; }
  // Ends the backlog with the failure, and returns it. Unless the peer is gone, the next request
  // starts a new attempt to reach it.
  Failure FailBacklog();
  // Connects if need be, and posts as much as the rail takes.
  void PostBacklog();
  // Takes the channel off the waiting list if it has nothing more to do.
  void StopWaitingIfIdle();
  // Looks for a stall, probes the peer and advances the watch, as each is due. Then it asks for the
  // next tick, or leaves the ticking list.
  void Tick(TimePoint now);

  Link<Channel> waiting_link;
  Link<Channel> ticking_link;
  bool listed_as_gone = false;

 private:
  template <typename T>
  void PostOrQueue(T& request);
  RailStatus Post(PacketRequest& packet);
  RailStatus Post(TransferRequest& transfer);
  std::optional<Extent> ExtentOnRail(const TransferRequest& transfer) const;
  RailStatus PostIfDue(OwnRequest& request);
  void NotePosted();
  RailStatus ConnectAndPost();
  void EndRequest(Request& request, const Failure& failure);

  void StartWaiting();
  void RequestTicks(std::chrono::milliseconds period);
  void RequestProbeTicks();
  void AdvanceWatch();
  void CutIfStalled(TimePoint now);
  bool DelaysOtherBacklog() const;
  void StopHoldingBack();
  // A channel that is held back has one request in flight at most.
  bool may_post() const { return !stall_guard_.holds_back() || in_flight_ == 0; }
  void Disconnect();
  void MoveToNextRail();
  void HandleRefusal(RailStatus status);
  // Starts the timeout, unless it is running, and fails the channel if it has run out.
  void NoteTrouble(const Failure& cause);
  void FailIfTimedOut();

  ChannelContext& context_;
  Address address_;
  ReorderBuffer arrivals_;

  Rail* const local_rail_;
  Rail* rail_;
  Route route_;
  uint32_t last_sequence_ = 0;
  uint32_t in_flight_ = 0;
  uint32_t awaited_answers_ = 0;
  Backlog backlog_;
  OwnRequest introduction_{Request::Type::kIntroduction, *this};
  OwnRequest probe_{Request::Type::kProbe, *this};
  StallGuard stall_guard_;
  PeerWatch watch_;  // On the first rail.

  bool ticking_ = false;  // It is on the ticking list.
  bool posted_since_tick_ = false;
  TimePoint quiet_since_;  // The last tick that found it in use.

  bool connected_ = false;
  bool waiting_ = false;      // It is on the waiting list, and new requests join the backlog.
  bool rail_failed_ = false;  // It moves to the next rail once nothing is in flight.
  // It has left a rail, and connects on the next even with nothing to post, because only a
  // connected route reports the peer's death.
  bool reconnecting_ = false;
  bool failure_unreported_ = false;
  bool gone_ = false;
  Failure failure_;
  // The timeout runs while there is trouble. Each delivery ends that.
  struct Trouble {
    TimePoint since;
    Failure cause;
  };
  std::unique_ptr<Trouble> trouble_;
  // Since when the rail has taken nothing, with nothing in flight: the start of a connect, say.
  std::optional<TimePoint> refused_since_;
  std::optional<TimePoint> paused_until_;
};

// What the channels of one endpoint share.
struct ChannelContext {
  const ChannelOptions options;
  const Introduction introduction;
  // The channels that have a backlog, or a failure to report.
  List<Channel, &Channel::waiting_link> waiting;
  // The channels that have posted lately or await an answer, and the shortest period they ask for.
  List<Channel, &Channel::ticking_link> ticking;
  std::chrono::milliseconds tick_period = kNoTicks;
  size_t requests_delaying_close = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_CHANNEL_H_
