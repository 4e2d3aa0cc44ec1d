// One one-sided operation of the application, from its start to its completion, and what the
// initiator keeps for each of its targets. An operation travels in *pieces*. A *direct* piece is an
// RDMA read or write. A *served* piece is a packet that the target's CPU executes and answers. The
// RmaInitiator owns all this, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_RMA_ACCESS_H_
#define PROVIDER_PROTOCOL_RMA_ACCESS_H_

#include <unordered_map>
#include <vector>

#include "provider/channel/request.h"
#include "provider/protocol/rma_operation.h"
#include "provider/protocol/wait_list.h"

namespace xrcm::ofi {

class RmaInitiator;
struct Peer;

struct RmaAccess : Pooled<RmaAccess> {
  struct Progress {
    size_t issued = 0;  // The bytes for which pieces have been made.
    int pieces = 0;     // Those that have not ended.
    // Where to go on from once they have, because a direct piece has failed.
    std::optional<size_t> resume_at;
    size_t bounce_until = 0;  // Its buffer could not be registered up to here.
    bool is_queued = false;
    bool has_started = false;
    bool has_done_a_piece = false;
    bool was_refused = false;  // By the adapter.
    bool owes_notice = false;  // The target is to be told of its end, and has not been.
    RemoteKeys keys;           // Empty while its pieces must be served.
    RemoteKeys failed_keys;
    Failure outcome;
  };

  RmaOperation operation;
  std::vector<char> injected;
  Peer* peer = nullptr;
  Progress progress;
  Link<RmaAccess> link;
  WaitEntry wait;
};

struct DirectPiece final : TransferRequest, Pooled<DirectPiece> {
  void OnEnded(const Failure& failure) override;

  RmaInitiator* owner = nullptr;
  RmaAccess* access = nullptr;
  size_t offset = 0;
  Link<DirectPiece> target_link;
};

// It ends when its packet has, and its reply has come or never will. Either may be first.
struct ServedPiece final : PacketRequest, Pooled<ServedPiece> {
  ServedPiece() : PacketRequest(Lane::kControl) {}
  void OnEnded(const Failure& failure) override;

  RmaInitiator* owner = nullptr;
  RmaAccess* access = nullptr;
  size_t offset = 0;
  size_t size = 0;
  std::vector<char> inputs;  // A compare's two inputs, since a packet has only one tail.
  bool in_channel = false;
  bool awaits_reply = false;
  Link<ServedPiece> reply_link;
};

// What replaces the rkey in a region's key.
struct LearnedKeys {
  // What the target has sent, or the key's own rkey while a key query is under way. Empty from a
  // refusal until the target has served an access with that key.
  RemoteKeys current;
  // The adapter refused these for an access that the CPU then served. The region's pages have most
  // likely been replaced, so they are never tried again.
  RemoteKeys useless;
};

struct RmaTarget {
  List<RmaAccess, &RmaAccess::link> queued;  // Those that have a piece to issue, in their turns.
  List<ServedPiece, &ServedPiece::reply_link> awaiting_reply;
  List<DirectPiece, &DirectPiece::target_link> direct_pieces;
  int pieces = 0;
  bool has_open_key_query = false;
  std::unordered_map<uint64_t, LearnedKeys> learned_keys;  // By the region's key.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RMA_ACCESS_H_
