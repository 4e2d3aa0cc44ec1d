// The protocol of one endpoint, and all that the layer above sees of it: operations go in, and
// completions come out. It has no verbs, clock or thread of its own, so a seeded test can drive it.
// One thread at a time. After a call has thrown std::bad_alloc, only destroy it.

#ifndef PROVIDER_PROTOCOL_MESSENGER_H_
#define PROVIDER_PROTOCOL_MESSENGER_H_

#include <memory>
#include <unordered_map>

#include "provider/channel/channel_table.h"
#include "provider/memory/mr_cache.h"
#include "provider/protocol/fence_queue.h"
#include "provider/protocol/message_receiver.h"
#include "provider/protocol/message_sender.h"
#include "provider/protocol/rma_server.h"

namespace xrcm::ofi {

class Messenger final : private ChannelTable::Listener {
 public:
  struct Options {
    ChannelOptions channels;
    MrCache::Limits mr_cache;
    size_t backlog_limit = 0;  // With this many messages waiting for a peer, injects are refused.
    size_t unexpected_bytes = 64 << 20;
    RmaInitiator::Options rma_initiator;
    RmaServer::Options rma_server;
    bool orders_rma = false;  // See FenceQueue.
  };

  // The rails and the sinks must outlive it. Stop the rails' traffic before destroying it.
  Messenger(const Options& options, CompletionSink& sent, CompletionSink& received);

  // These return 0 or a negative errno. A null `source` is any, and `min_room` is
  // FI_OPT_MIN_MULTI_RECV.
  int Send(const Address& destination, const Operation& operation);
  int Receive(const Address* source, const Operation& operation, size_t min_room);
  int Access(const Address& target, const RmaOperation& operation);
  // An operation that is past cancelling completes in its own time.
  void Cancel(const void* context);

  // False if the rails had nothing.
  bool Progress();
  // For the application's polls, as in ChannelTable.
  void ProgressBriefly();
  // For when one of a rail's event_fds is readable. Call Progress afterwards, until it gives false.
  void TakeEvents() { channels_.TakeEvents(); }
  // The timer, as in ChannelTable.
  std::chrono::milliseconds tick_period() const { return channels_.tick_period(); }
  void Tick() { channels_.Tick(); }
  // There is work that only another call of Progress will do, and that no event will announce.
  bool needs_progress() const { return channels_.needs_progress(); }
  // Takes a survey, as WaitList describes. Gives the number of items that it had to look through.
  size_t SurveyWaits(TimePoint now);
  RmaServer& rma_server() { return rma_server_; }
  // The address of the sender in a report. Call it during that report.
  const Address& AddressOf(uint64_t source_id) {
    return channels_.FindChannel(source_id)->address();
  }
  size_t peer_count() const { return channels_.channel_count(); }
  // Set once the endpoint can do nothing more.
  const Failure& broken() const { return channels_.broken(); }

  // Drops the messages that arrive from now on. Call Progress until `can_close`: an inject or an
  // ack has no completion that the application could have waited for.
  void BeginClose();
  bool can_close() const {
    return (!channels_.has_requests_delaying_close() && !sender_.sends().keeps_injects() &&
            !rma_initiator_.has_silent_operations() && !fences_.has_silent_entries()) ||
           broken();
  }

 private:
  std::unique_ptr<Channel> CreateChannel(ChannelContext& context, uint64_t peer_id) override;
  void OnChannelCreated(Channel& channel) override;
  void OnPacket(Channel& channel, const Header& header, Bytes body) override;
  void OnPeerFailed(Channel& channel, const Failure& failure) override;
  void OnBroken(const Failure& failure) override;

  void FollowUpPoll(bool busy, uint32_t calls_per_release);
  [[gnu::noinline]] void ReleaseIdleMemory();
  Peer& PeerAt(const Address& address) { return static_cast<Peer&>(channels_.ChannelTo(address)); }

  const size_t backlog_limit_;
  WaitList waits_;
  MrCache mr_cache_;
  std::unordered_map<uint64_t, PeerQueues> service_queues_;  // By the service name's id.
  ChannelTable channels_;
  ControlSender control_;
  MessageSender sender_;
  MessageReceiver receiver_;
  RmaInitiator rma_initiator_;
  RmaServer rma_server_;
  FenceQueue fences_;
  bool closing_ = false;
  uint32_t calls_since_release_ = 0;  // Of idle memory, from the first that had work to do.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_MESSENGER_H_
