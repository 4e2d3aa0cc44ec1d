// The receiving half of the protocol: posted receives and unexpected messages, peek, claim, discard
// and multi-receive. The Messenger owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_MESSAGE_RECEIVER_H_
#define PROVIDER_PROTOCOL_MESSAGE_RECEIVER_H_

#include <unordered_map>

#include "provider/protocol/completion_sink.h"
#include "provider/protocol/operation.h"
#include "provider/protocol/posted_receives.h"
#include "provider/protocol/rendezvous_reader.h"
#include "provider/protocol/unexpected_budget.h"
#include "provider/protocol/unexpected_messages.h"

namespace xrcm::ofi {

class MessageReceiver {
 public:
  MessageReceiver(MrCache& mr_cache, ControlSender& control, CompletionSink& sink,
                  size_t unexpected_bytes, Counters& counters)
      : control_(control),
        reader_(mr_cache, control),
        budget_(unexpected_bytes, control, counters.unexpected_bytes()),
        sink_(sink) {}

  // A null `source` is any. `min_room` is FI_OPT_MIN_MULTI_RECV. Returns 0 or a negative errno.
  int StartReceive(Peer* source, const Operation& operation, size_t min_room);
  // False if no receive with that context is waiting for a message.
  bool CancelReceive(const void* context);

  void OnMessage(Peer& peer, const Header& header, Bytes body);
  void FailPostedReceives(const Failure& failure);
  // Drops every unexpected message, and fails the sends that wait for their match.
  void RefuseUnexpected();

  RendezvousReader& reader() { return reader_; }
  size_t SurveyWaits(WaitList& waits);
  void ReleaseIdleMemory();

 private:
  // Pairs messages with receives, each with the earliest that fits.
  struct Matcher {
    PostedReceives receives;
    UnexpectedMessages messages;
  };

  // `receive` is the first that fits, or null.
  [[gnu::noinline]] void TakeMessage(Peer& peer, const Header& header, Bytes body,
                                     Receive* receive);
  Matcher& MatcherFor(bool tagged) { return tagged ? tagged_ : untagged_; }

  int PeekMessage(const Filter& filter, const Operation& operation);
  int ReceiveClaimed(const Operation& operation);
  Receive* NewReceive(const Filter& filter, const Operation& operation);
  void KeepUnexpected(const Message& message, SourceQueues& source, Matcher& matcher);
  void DiscardUnexpected(Unexpected* unexpected, int code = 0);
  void FreeUnexpected(Unexpected* unexpected);

  // Gives the message to a receive that is in its matcher. False if that is a multi-receive with no
  // room for it: the receive is then withdrawn, and the message needs another.
  bool MatchMessage(Receive* receive, const Message& message);
  bool MatchToMultiReceive(Receive* receive, const Message& message);
  // Moves the payload into the buffer. For a rendezvous, that takes until it has been fetched.
  void StartDelivery(Receive* receive, const IoVector& into, const Message& message);
  void FinishDelivery(Receive* receive, fi_cq_tagged_entry& entry, const Peer& peer,
                      const Failure& failure);
  void WithdrawReceive(Receive* receive, const Failure& failure);
  void ReleaseMultiReceive(Receive* receive);

  ControlSender& control_;
  RendezvousReader reader_;
  UnexpectedBudget budget_;
  CompletionSink& sink_;
  Matcher untagged_, tagged_;
  Pool<Receive> receives_;
  Pool<Unexpected> unexpected_;
  std::unordered_map<const void*, Unexpected*> claimed_;  // By the claim's context.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_MESSAGE_RECEIVER_H_
