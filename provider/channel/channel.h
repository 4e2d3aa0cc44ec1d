// An endpoint's link with one peer. It numbers packets, connects on first use, and posts again what
// a rail did not deliver. Its parts decide the rest: RailSelector the rail, TroubleTimer when the
// peer cannot be reached, PeerWatch whether it has ended, and StallGuard when it blocks others. The
// ChannelTable owns it. Used under the domain's lock.
//
// All packets in flight are on one rail, the *current* one. The channel moves to another only with
// nothing in flight, so a packet is delivered only after each earlier one has been delivered, or
// the peer has been told that it never will be.

#ifndef PROVIDER_CHANNEL_CHANNEL_H_
#define PROVIDER_CHANNEL_CHANNEL_H_

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "provider/channel/backlog.h"
#include "provider/channel/introducer.h"
#include "provider/channel/options.h"
#include "provider/channel/path.h"
#include "provider/channel/peer_watch.h"
#include "provider/channel/rail_selector.h"
#include "provider/channel/reorder_buffer.h"
#include "provider/channel/stall_guard.h"
#include "provider/channel/trouble_timer.h"

namespace xrcm::ofi {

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
  // The counters for the peer's node, from then on.
  xrcm_traffic& traffic() const { return *traffic_; }
  // Whether it uses the local rail. It leaves that for good if it cannot connect there.
  bool is_local() const { return &path_.rail() == local_rail_; }
  // Whether the peer counts as ended. `failure` says why, and only ReviveIfGone undoes it.
  bool gone() const { return gone_; }
  const Failure& failure() const { return failure_; }
  // True while FailBacklog ends the requests. One that is submitted meanwhile does not end with
  // them, but starts a new attempt to reach the peer.
  bool is_failing_backlog() const { return is_failing_backlog_; }
  size_t waiting_messages() const { return backlog_.messages(); }

  // Whether a transfer of this size is split over those rails that work, and that it has keys for.
  bool WouldStripe(size_t size) const;
  // The rails on which a transfer's local region should be registered.
  RailSet transfer_rails() const;
  // The rails for which a transfer should have the peer's keys, as the peer numbers them. None
  // until the channel has connected.
  RailSet wanted_peer_rails() const;
  // The rails on which to register a region for the peer to read, and how the peer changes that.
  RailSet offered_rails() const {
    return transfer_rails() == kAllRails || rails_read_by_peer_ == 0 ? transfer_rails()
                                                                     : rails_read_by_peer_;
  }
  void NoteRailsReadByPeer(RailSet rails) { rails_read_by_peer_ = rails; }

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

  // For its parts.

  // The transfer goes to the current rail, and keeps its order there.
  void SubmitUnstriped(TransferRequest& transfer);
  // A side path has posted a request. It counts as in flight here too.
  void NoteSidePost();
  Failure RefusalOf(const char* detail) const;
  void EndRequest(Request& request, const Failure& failure);

  // For the table.

  ReorderBuffer& arrivals() { return arrivals_; }
  // The peer could not reach this endpoint over these rails.
  void AvoidRails(RailSet failed);
  PeerWatch& watch() { return watch_; }

  // A peer that sends is running, so a channel that is held back tries again at once.
  void NotePacketFromPeer() {
    if (stall_guard_.holds_back()) [[unlikely]]
      paused_until_.reset();
  }
  // Makes sure that the channel hears of its peer's end, even if it is not connected.
  void WatchPeer();
  // Whether the table may destroy it, once the protocol no longer points to it. A peer that may
  // live on a rail which was not asked can come back, and its sequence numbers must then still be
  // known.
  bool is_finished() const {
    return gone_ && !waiting_ && in_flight_ == 0 && (is_local() || watch_.AskedAllRailsOfPeer());
  }
  void StopTicks();

  void OnDelivered(Request& request);
  void OnUndelivered(Request& request, Verdict verdict, const char* detail);
  void MarkFailed(int code, const std::string& reason);
  void MarkGone(int code, const std::string& reason);
  // A rail has said that the peer is not on it.
  void OnPeerLeftRail(const Failure& cause = {FI_EHOSTUNREACH, kPeerEnded});
  void CheckWhetherGone();
  // For a peer that may only have had no rail in common with us for a while. False if it was not
  // gone.
  bool ReviveIfGone();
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
  // Looks for a stall, probes the peer and other rails, and advances the watch, as each is due.
  // Then it asks for the next tick, or leaves the ticking list.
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
  RailStatus Connect();
  RailStatus ConnectAndPost();

  // True for a packet that has its number, which the peer must then be told to skip.
  bool NoteIfGivenUp(Request& failed);

  void StartWaiting();
  void RequestTicks(std::chrono::milliseconds period);
  void RequestProbeTicks();
  void AdvanceWatch();
  void CutIfStalled(TimePoint now);
  bool DelaysOtherBacklog() const;
  void StopHoldingBack();
  // A channel that is held back has one request in flight at most.
  bool may_post() const { return !stall_guard_.holds_back() || in_flight_ == 0; }
  bool has_other_rails() const;
  // Whether other rails may take requests now. They must not keep the channel from draining.
  bool may_use_side_paths() const;
  RailSelector& selector();
  void LookForBetterRail(TimePoint now);
  void Disconnect();
  void ChangeRail();
  void LeaveRailWithoutPeer(const Failure& cause);
  void HandleRefusal(RailStatus status);
  // Starts the timeout, unless it is running, and fails the channel if it has run out.
  void NoteTrouble(const Failure& cause);
  void FailIfTimedOut();

  ChannelContext& context_;
  Address address_;
  xrcm_traffic* traffic_ = nullptr;
  ReorderBuffer arrivals_;

  Rail* const local_rail_;
  Path path_;  // On the current rail.
  uint32_t last_sequence_ = 0;
  uint32_t in_flight_ = 0;
  uint32_t awaited_answers_ = 0;
  Backlog backlog_;
  Introducer introducer_{*this};
  OwnRequest probe_{Request::Type::kProbe, *this};
  StallGuard stall_guard_;
  TroubleTimer trouble_;
  std::unique_ptr<RailSelector> selector_;
  RailSet rails_read_by_peer_ = 0;
  PeerWatch watch_;

  bool ticking_ = false;  // It is on the ticking list.
  bool posted_since_tick_ = false;
  TimePoint quiet_since_;  // The last tick that found it in use.

  bool waiting_ = false;  // It is on the waiting list, and new requests join the backlog.
  // Why it changes its rail once nothing is in flight.
  enum class Move : uint8_t { kNone, kToBetterRail, kRailFailed, kRailFailedPeer, kPeerLacksRail };
  Move move_ = Move::kNone;
  // It has left a rail, and connects on the next even with nothing to post, because only a
  // connected route reports the peer's death.
  bool reconnecting_ = false;
  bool failure_unreported_ = false;
  bool is_failing_backlog_ = false;
  bool gone_ = false;
  Failure failure_;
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
