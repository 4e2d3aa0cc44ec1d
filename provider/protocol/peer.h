// Another endpoint, as the protocol sees it: the channel to it, and its part of the matching
// queues. The ChannelTable owns it. Used under the domain's lock.

#ifndef PROVIDER_PROTOCOL_PEER_H_
#define PROVIDER_PROTOCOL_PEER_H_

#include "provider/channel/channel.h"
#include "provider/protocol/matcher.h"

namespace xrcm::ofi {

struct Peer final : Channel {
  using Channel::Channel;

  SourceQueues& QueuesFor(bool is_tagged) { return is_tagged ? tagged : untagged; }
  bool IsReferenced() const override {
    return references != 0 || we_throttle_it || !untagged.receives.empty() ||
           !tagged.receives.empty();
  }

  SourceQueues untagged, tagged;
  // The unexpected messages, the transfers and the unacked sends that point to it.
  size_t references = 0;
  // A receiver that has too many unexpected payloads *throttles* their senders, which then send
  // only envelopes.
  bool throttles_us = false;
  bool we_throttle_it = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_PEER_H_
