// One send of the application, from its start to its completion. The SendTable owns it. Used under
// the domain's lock.

#ifndef PROVIDER_PROTOCOL_SEND_H_
#define PROVIDER_PROTOCOL_SEND_H_

#include <vector>

#include "provider/memory/region.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/peer.h"

namespace xrcm::ofi {

class SendTable;

// It is itself the packet that carries the message or its envelope.
struct Send final : PacketRequest, Pooled<Send> {
  Send() : PacketRequest(Lane::kMessage) {}
  void OnEnded(const Failure& failure) override;

  SendTable* owner = nullptr;
  uint64_t flags = 0;
  size_t size = 0;
  WaitEntry wait;
  // Its packets that the channel has not ended. They may still copy from its buffer.
  int packets_in_channel = 0;
  Failure outcome;
  std::vector<char> injected;  // A copy of an inject's payload that does not fit in the head.

  // While it waits for an ack.
  uint64_t cookie = 0;  // Otherwise 0.
  Peer* peer = nullptr;

  // For a rendezvous.
  IoVector payload;
  Region offered;  // The piece that the receiver may read.
  bool was_pulled = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_SEND_H_
