// The sending half of the protocol: it picks each message's kind of packet. The Messenger owns it,
// and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_MESSAGE_SENDER_H_
#define PROVIDER_PROTOCOL_MESSAGE_SENDER_H_

#include "provider/protocol/operation.h"
#include "provider/protocol/rendezvous_server.h"
#include "provider/protocol/send_table.h"

namespace xrcm::ofi {

class MessageSender {
 public:
  MessageSender(MrCache& mr_cache, ControlSender& control, CompletionSink& sink)
      : sink_(sink), sends_(mr_cache, control, sink), server_(mr_cache, sends_, control) {}

  // Returns 0 or a negative errno.
  int StartSend(Peer& peer, const Operation& operation);
  void OnThrottle(Peer& peer, bool throttled);

  SendTable& sends() { return sends_; }
  const SendTable& sends() const { return sends_; }
  RendezvousServer& server() { return server_; }

 private:
  bool TrySendAtOnce(Peer& peer, const Operation& operation, Bytes payload);
  [[gnu::flatten]] void SubmitInline(Peer& peer, const Operation& operation, Bytes payload);
  Send& AddSend(Peer& peer, const Operation& operation, size_t size);
  static void Submit(Peer& peer, Send& send);
  [[gnu::noinline]] int SubmitSend(Peer& peer, const Operation& operation);
  void AddPayload(Send& send, const Operation& operation, size_t size);
  void KeepPayloadBack(Send& send, Peer& peer);

  CompletionSink& sink_;
  SendTable sends_;
  RendezvousServer server_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_MESSAGE_SENDER_H_
