// The sending half of the protocol: it picks a message's kind of packet, and completes the send.
// The Messenger owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_MESSAGE_SENDER_H_
#define PROVIDER_PROTOCOL_MESSAGE_SENDER_H_

#include <map>
#include <vector>

#include "provider/memory/mr_cache.h"
#include "provider/protocol/completion_sink.h"
#include "provider/protocol/operation.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/peer.h"

namespace xrcm::ofi {

class MessageSender {
 public:
  MessageSender(const Address& own_address, MrCache& mr_cache, CompletionSink& sink)
      : own_address_(own_address), mr_cache_(mr_cache), sink_(sink) {}

  // Returns 0 or a negative errno.
  int StartSend(Peer& peer, const Operation& operation);

  void OnAck(const Peer& peer, const Header& header);
  void OnPeerFailed(const Peer& peer, const Failure& failure);

 private:
  // A send is complete once the channel has ended its packet, and its ack, if it asked for one, has
  // come. Those two can happen in either order.
  struct Send final : PacketRequest, Pooled<Send> {
    Send() : PacketRequest(Lane::kMessage) {}
    void OnEnded(const Failure& failure) override;

    MessageSender* owner = nullptr;
    uint64_t flags = 0;
    uint64_t cookie = 0;  // Not 0 while it waits for an ack.
    bool in_channel = false;
    Failure outcome;
    Regions regions;
    std::vector<char> injected;  // A copy of an inject's payload that does not fit in the head.
  };

  void RequestAck(Send& send, PacketKind kind);
  void AddPayload(Send& send, const Operation& operation, size_t size);
  // Returns 0 or a negative errno.
  int AddRemoteSegments(Send& send, const Operation& operation);
  void EndWaitForAck(Send& send, const Failure& failure);
  void CompleteIfDone(Send& send);

  const Address& own_address_;
  MrCache& mr_cache_;
  CompletionSink& sink_;
  Pool<Send> sends_;
  uint64_t last_cookie_ = 0;
  std::map<uint64_t, Send*> awaiting_ack_;  // By cookie.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_MESSAGE_SENDER_H_
