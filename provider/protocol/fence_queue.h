// Keeps back the operations that must wait for earlier ones to the same peer: one with FI_FENCE,
// and all that follow it. The Messenger owns it, and uses it under the domain's lock.
//
// It also gives an endpoint the orders among reads, writes and sends that it has asked for. A QP
// keeps those only until it fails: a write that is posted again may land after what followed it.

#ifndef PROVIDER_PROTOCOL_FENCE_QUEUE_H_
#define PROVIDER_PROTOCOL_FENCE_QUEUE_H_

#include <list>
#include <map>
#include <vector>

#include "provider/protocol/message_sender.h"
#include "provider/protocol/rma_initiator.h"

namespace xrcm::ofi {

class FenceQueue {
 public:
  // With `orders_rma`, every operation waits for the one-sided operations before it.
  FenceQueue(bool orders_rma, MessageSender& sender, CompletionSink& sent, RmaInitiator& initiator)
      : orders_rma_(orders_rma), sender_(sender), sent_(sent), initiator_(initiator) {}

  // Whether an operation with these flags must be kept back.
  bool Blocks(const Peer& peer, uint64_t flags) const {
    if ((flags & FI_FENCE) == 0 && peer.open_accesses == 0 && peer.fenced == 0) [[likely]]
      return false;
    return peer.fenced != 0 || MustWait(peer, flags);
  }
  // Returns 0 or a negative errno.
  [[gnu::noinline]] int Add(Peer& peer, const Operation& send);
  void Add(Peer& peer, const RmaOperation& access);
  // Ends with FI_ECANCELED an operation that has this context, if any.
  bool Cancel(const void* context);

  // What waited for an operation that has timed out must not take effect without it.
  void OnPeerFailed(Peer& peer, const Failure& failure);

  // Whether it keeps an operation that has no completion for the application to wait for.
  bool has_silent_entries() const;
  bool empty() const { return queues_.empty(); }
  // Starts those that need wait no longer. Call it after any operation may have ended.
  [[gnu::noinline]] void StartUnblocked();

 private:
  // A send uses the fields that it has in common with a write.
  struct Entry {
    RmaOperation operation;
    uint64_t tag = 0;
    std::vector<char> injected;
  };
  struct Queue {
    Peer* peer = nullptr;
    std::list<Entry> entries;
  };

  bool MustWait(const Peer& peer, uint64_t flags) const {
    if ((flags & FI_FENCE) != 0) return peer.open_sends != 0 || peer.open_accesses != 0;
    return orders_rma_ && peer.open_accesses != 0;
  }
  Entry& AddEntry(Peer& peer, const RmaOperation& operation);
  void Start(Peer& peer, const Entry& entry);
  void Fail(const Entry& entry, const Failure& failure);

  const bool orders_rma_;
  MessageSender& sender_;
  CompletionSink& sent_;
  RmaInitiator& initiator_;
  // By Peer::fence_queue_id. The peer's own id changes when its service has been looked up.
  std::map<uint64_t, Queue> queues_;
  uint64_t last_queue_id_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_FENCE_QUEUE_H_
