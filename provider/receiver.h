// The receiving half of the protocols in wire.h: posted and unexpected messages, peek, claim,
// discard and multi-receive. Used under the domain's lock.

#ifndef PROVIDER_RECEIVER_H_
#define PROVIDER_RECEIVER_H_

#include <unordered_map>

#include "provider/address_vector.h"
#include "provider/fetcher.h"
#include "provider/matcher.h"
#include "provider/operation.h"
#include "provider/reporter.h"

namespace xrcm::ofi {

class Receiver {
 public:
  // Completions name their source only if there are `sources`.
  Receiver(Transport& transport, Registrar& registrar, const Reporter& reporter,
           const AddressVector* sources)
      : fetcher_(transport, registrar), reporter_(reporter), sources_(sources) {}

  // A null `source` is any. `least_room` is FI_OPT_MIN_MULTI_RECV. Returns 0 or a negative errno.
  int Start(Peer* source, const Operation& operation, size_t least_room);
  // False if no receive with that context is waiting for a message.
  bool Cancel(const void* context);

  void OnMessage(Peer& peer, const Header& header, Bytes rest);
  void FailAll(const Failure& failure);

 private:
  Matcher& MatcherFor(bool tagged) { return tagged ? tagged_ : untagged_; }
  fi_addr_t SourceOf(const Peer& peer) const;

  int Peek(const Filter& filter, const Operation& operation);
  int TakeClaimed(const Operation& operation);
  Receive* NewReceive(const Filter& filter, const Operation& operation);
  void Hold(const Message& message, Mailbox& source, Matcher& matcher);
  void Discard(Unexpected* unexpected);
  void Free(Unexpected* unexpected);

  // The receive is in its matcher. False if it is a multi-receive that had no room, and is over.
  bool Offer(Receive* receive, const Message& message);
  void Land(Receive* receive, const Buffers& into, const Message& message);
  void Landed(Receive* receive, fi_cq_tagged_entry entry, const Peer& peer, const Failure& failure);
  void Withdraw(Receive* receive, const Failure& failure);
  void ReleaseMultiReceive(Receive* receive);

  Fetcher fetcher_;
  const Reporter& reporter_;
  const AddressVector* const sources_;
  Matcher untagged_, tagged_;
  Pool<Receive> receives_;
  Pool<Unexpected> unexpected_;
  std::unordered_map<const void*, Unexpected*> claimed_;  // By the claim's context.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RECEIVER_H_
