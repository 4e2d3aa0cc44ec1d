// The initiator's part of one-sided operations: it cuts each into pieces, and reports its end once
// it has taken effect at the target. rma_access.h defines the words. Reads and writes are direct
// wherever the target's keys are known. Atomics are served, and so is all within a node. The
// Messenger owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_RMA_INITIATOR_H_
#define PROVIDER_PROTOCOL_RMA_INITIATOR_H_

#include "provider/memory/mr_cache.h"
#include "provider/protocol/completion_sink.h"
#include "provider/protocol/control_sender.h"
#include "provider/protocol/peer.h"
#include "provider/protocol/rma_access.h"

namespace xrcm::ofi {

class RmaInitiator {
 public:
  struct Options {
    bool has_provider_keys = false;  // The keys are RegionKeys.
    CompletionSink* sink = nullptr;
  };

  RmaInitiator(const Options& options, MrCache& mr_cache, ControlSender& control)
      : options_(options), mr_cache_(mr_cache), control_(control) {}

  // An atomic must fit in one request. Any failure comes later, through the sink.
  void Start(Peer& peer, const RmaOperation& operation);
  // For an operation that was never started.
  void ReportEnd(const RmaOperation& operation, const Failure& failure) const;

  [[gnu::noinline]] void OnReply(Peer& peer, const Header& header, Bytes body);
  void OnPieceEnded(DirectPiece& piece, const Failure& failure);
  void OnPacketEnded(ServedPiece& piece, const Failure& failure);
  void OnPeerFailed(Peer& peer, const Failure& failure);

  // Whether an operation is under way that has no completion for the application to wait for.
  bool has_silent_operations() const { return silent_operations_ != 0; }
  size_t SurveyWaits(WaitList& waits);
  void ReleaseIdleMemory();

 private:
  RemoteKeys FindKeys(const RmaAccess& access) const;
  void LearnKeys(RmaAccess& access, const RemoteKeys& keys);
  void QueryKeysOnce(const RmaAccess& access);
  void DistrustKey(RmaTarget& target, uint64_t key);

  void IssuePieces(RmaTarget& target);
  void IssueDirectPiece(RmaAccess& access);
  void IssueServedPiece(RmaAccess& access);

  void StopAwaitingReply(ServedPiece& piece, const Failure& failure);
  void EndIfDone(ServedPiece& piece);
  void EndPiece(RmaAccess& access);
  // Queues it if it has a piece to issue, and completes it if it has nothing left to do.
  void Advance(RmaAccess& access);

  const Options options_;
  MrCache& mr_cache_;
  ControlSender& control_;
  Pool<RmaAccess> accesses_;
  Pool<DirectPiece> direct_pieces_;
  Pool<ServedPiece> served_pieces_;
  uint64_t last_cookie_ = 0;
  size_t silent_operations_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RMA_INITIATOR_H_
