// Owns the sends that have not completed, and is the one place that completes them. The
// MessageSender owns it, and uses it under the domain's lock.
//
// It keeps the rule that a buffer has one owner at a time. A send completes, in success or failure,
// only when the channel has ended all its packets, and no key that the receiver may still use can
// reach its buffer.

#ifndef PROVIDER_PROTOCOL_SEND_TABLE_H_
#define PROVIDER_PROTOCOL_SEND_TABLE_H_

#include <map>

#include "provider/memory/mr_cache.h"
#include "provider/protocol/completion_sink.h"
#include "provider/protocol/control_sender.h"
#include "provider/protocol/send.h"

namespace xrcm::ofi {

class SendTable {
 public:
  SendTable(MrCache& mr_cache, ControlSender& control, CompletionSink& sink)
      : mr_cache_(mr_cache), control_(control), sink_(sink) {}

  Send& Add(void* context, uint64_t flags);
  // Gives the send a cookie, unless it has one.
  void AwaitAck(Send& send, Peer& peer);
  // Makes the send a rendezvous. `payload` stays here until the receiver asks for it.
  void KeepPayload(Send& send, Peer& peer, const IoVector& payload);
  // The send that waits for this peer's ack, or null.
  Send* Find(const Peer& peer, uint64_t cookie) const;

  void OnPacketEnded(Send& send, const Failure& failure);
  void OnAck(const Peer& peer, const Header& header);
  void OnPeerFailed(const Peer& peer, const Failure& failure);

  // Whether a throttled inject's payload still waits here to be pulled. A close must wait for it,
  // since the application cannot.
  bool keeps_injects() const { return kept_injects_ != 0; }
  size_t SurveyWaits(WaitList& waits);
  void ReleaseIdleMemory() { sends_.ReleaseIdleItems(); }

 private:
  void GiveUpOnAck(Send& send, const Failure& failure);
  void EndWaitForAck(Send& send, const Failure& failure);
  void CompleteIfDone(Send& send);

  MrCache& mr_cache_;
  ControlSender& control_;
  CompletionSink& sink_;
  Pool<Send> sends_;
  uint64_t last_cookie_ = 0;
  std::map<uint64_t, Send*> awaiting_ack_;  // By cookie.
  size_t kept_injects_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_SEND_TABLE_H_
