// The channels of one endpoint, by peer. It polls the rails, hands each packet to the protocol once
// and in order, and gives the channels that wait their turns. It has no verbs, clock or thread of
// its own. The Messenger owns it, and uses it under the domain's lock.

#ifndef PROVIDER_CHANNEL_CHANNEL_TABLE_H_
#define PROVIDER_CHANNEL_CHANNEL_TABLE_H_

#include <deque>
#include <forward_list>
#include <memory>
#include <unordered_map>

#include "provider/channel/channel.h"
#include "provider/channel/fabric_pacer.h"
#include "provider/channel/service_table.h"

namespace xrcm::ofi {

class ChannelTable final : private Rail::Listener {
 public:
  // The protocol's side. The On… functions are called from Progress and TakeEvents, and may submit.
  class Listener {
   public:
    // The protocol keeps its own state for a peer in a subclass of Channel.
    virtual std::unique_ptr<Channel> CreateChannel(ChannelContext& context, uint64_t peer_id) = 0;
    // The channel that was just created now has its address.
    virtual void OnChannelCreated(Channel&) {}
    // `body` is what follows the header. It lasts for the call.
    virtual void OnPacket(Channel& channel, const Header& header, Bytes body) = 0;
    // No ack is to be expected from this peer. All that arrived from it has been passed on.
    virtual void OnPeerFailed(Channel& channel, const Failure& failure) = 0;
    // Nothing will arrive any more, from any peer.
    virtual void OnBroken(const Failure& failure) = 0;

   protected:
    ~Listener() = default;
  };

  ChannelTable(const ChannelOptions& options, Listener& listener);

  const Address& own_address() const { return context_.options.rails.front()->address(); }
  // Creates the channel if there is none. The address may be a service name.
  Channel& ChannelTo(const Address& address);
  // Null if there is none.
  Channel* FindChannel(uint64_t id);

  // Ends with FI_ECANCELED a message that has this context and has never been posted, if any.
  bool CancelMessage(const void* context);

  // False if the rails had nothing.
  bool Progress();
  // For the application's polls. It may leave out the fabric's rails, as FabricPacer decides, so
  // false does not mean that all rails are empty.
  bool ProgressBriefly();
  // For when one of a rail's event_fds is readable. Call Progress afterwards, until it gives false.
  void TakeEvents();
  // Call Tick after a Progress, whenever this much time has passed since the last tick. It is
  // kNoTicks while the endpoint is idle, and any other call may shorten it.
  std::chrono::milliseconds tick_period() const { return context_.tick_period; }
  void Tick();

  size_t channel_count() const { return channels_.size(); }
  // Set once the endpoint can do nothing more.
  const Failure& broken() const { return broken_; }
  // There is work that only another call of Progress will do, and that no event will announce.
  bool needs_progress() const { return !context_.waiting.empty() || !gaps_.empty(); }
  bool has_requests_delaying_close() const { return context_.requests_delaying_close != 0; }

 private:
  void OnPacket(Bytes packet) override;
  void OnDelivered(RailRequest& request) override;
  void OnUndelivered(RailRequest& request, Verdict verdict, const char* detail) override;
  void OnPeerGone(uint64_t peer_id) override;
  void OnEventsMissed() override;
  void OnRailReopened() override;
  void OnBroken(const Failure& failure) override;

  [[gnu::noinline]] Channel& CreateChannel(const Address& address);
  // The channel that an address with a service leads to, if there is one under another id.
  Channel* FindServiceChannel(const Address& address);
  bool PollLocalRail();
  void ReportFailure(Channel& channel);
  void ForgetGonePeers();
  void ReviveIfGone(Channel& channel);
  // These three stay out of line, so that a packet that is due saves no registers for them.
  [[gnu::noinline]] void OnIntroduction(Bytes packet);
  [[gnu::noinline]] void HoldPacket(Channel& channel, Bytes packet);
  [[gnu::noinline]] void ReleaseHeldPackets(Channel& channel);
  void NoteGap(Channel& channel);
  // These two stay out of line, so that an empty poll is short enough to be inlined.
  [[gnu::noinline]] void WatchGaps();
  [[gnu::noinline]] void ServeWaitingChannels(bool rails_are_empty);

  ChannelContext context_;
  Listener& listener_;
  std::unordered_map<uint64_t, std::unique_ptr<Channel>> channels_;
  ServiceTable services_;
  Channel* latest_ = nullptr;  // Saves the look-up in a run of packets to or from one peer.
  // The channels that wait for a gap to fill, with the state in which the rails' last empty poll
  // found them.
  struct Gap {
    Channel* channel;
    uint32_t last_passed_on;
    TimePoint since;
    bool overdue = false;
  };
  std::forward_list<Gap> gaps_;
  // The channels whose peers have gone, oldest first. ForgetGonePeers runs when there are
  // `forget_at_` of them.
  std::deque<Channel*> gone_;
  size_t forget_at_ = 1;
  Failure broken_;
  FabricPacer pacer_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_CHANNEL_TABLE_H_
