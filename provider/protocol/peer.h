// Another endpoint, as the protocol sees it: the channel to it, and its part of the matching
// queues. The ChannelTable owns it. Used under the domain's lock.

#ifndef PROVIDER_PROTOCOL_PEER_H_
#define PROVIDER_PROTOCOL_PEER_H_

#include "provider/channel/channel.h"
#include "provider/protocol/matching.h"
#include "provider/protocol/rma_access.h"

namespace xrcm::ofi {

// What has been posted for one source, and what has arrived from it.
struct PeerQueues {
  SourceQueues untagged, tagged;
};

struct Peer final : Channel {
  using Channel::Channel;

  PeerName name() const { return {&traffic(), address().rank}; }
  // A message counts when its send starts, and when it or its envelope arrives.
  void CountSent(size_t bytes) const {
    ++traffic().messages_sent;
    traffic().bytes_sent += bytes;
  }
  void CountReceived(size_t bytes) const {
    ++traffic().messages_received;
    traffic().bytes_received += bytes;
  }

  SourceQueues& QueuesFor(bool is_tagged) { return is_tagged ? queues->tagged : queues->untagged; }
  bool IsReferenced() const override {
    return references != 0 || unacked_sends != 0 || open_accesses != 0 || fenced != 0 ||
           we_throttle_it || !own_queues.untagged.receives.empty() ||
           !own_queues.tagged.receives.empty();
  }

  PeerQueues own_queues;
  // The endpoints that have had one service share their queues, since a receive names them all.
  PeerQueues* queues = &own_queues;
  // The unexpected messages and the transfers that point to it.
  size_t references = 0;
  size_t unacked_sends = 0;
  // The sends and one-sided operations that have started and not completed, and those of either
  // kind that the FenceQueue keeps back.
  uint32_t open_sends = 0;
  uint32_t open_accesses = 0;
  uint32_t fenced = 0;
  uint64_t fence_queue_id = 0;     // From the first of those on.
  std::unique_ptr<RmaTarget> rma;  // From the first one-sided operation on.
  // Our pulls that it has yet to answer, and the transfers that wait for their turn to pull.
  size_t pulls = 0;
  RequestList waiting_to_pull;
  // A receiver that has too many unexpected payloads *throttles* their senders, which then send an
  // envelope in place of any payload that is not inline.
  bool throttles_us = false;
  bool we_throttle_it = false;
  bool was_sent_throttle = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_PEER_H_
