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

  SourceQueues untagged, tagged;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_PEER_H_
