// The target's part of one-sided operations. It pins the domain's regions, so that the adapter can
// serve reads and writes, and it serves the requests that come as packets. The channel passes each
// packet on once, so each atomic is applied once. The Messenger owns it, and uses it under the
// domain's lock.

#ifndef PROVIDER_PROTOCOL_RMA_SERVER_H_
#define PROVIDER_PROTOCOL_RMA_SERVER_H_

#include <unordered_map>
#include <vector>

#include "provider/memory/mr_cache.h"
#include "provider/protocol/completion_sink.h"
#include "provider/protocol/peer.h"
#include "provider/protocol/region_table.h"
#include "provider/protocol/rma_packets.h"

namespace xrcm::ofi {

class RmaServer {
 public:
  struct Options {
    // What the endpoint allows of FI_REMOTE_READ and FI_REMOTE_WRITE. With neither, the other two
    // may be null.
    uint64_t access = 0;
    const RegionTable* regions = nullptr;
    CompletionSink* sink = nullptr;  // Hears of each operation that has been served, or announced.
  };

  RmaServer(const Options& options, const Address& address, MrCache& mr_cache)
      : options_(options), address_(address), mr_cache_(mr_cache) {}

  // For a new region that has its RegionKey. Puts an rkey into that, if it can pin the region.
  bool PinAndCompleteKey(ExposedRegion& region);
  // From then on the adapter refuses accesses to it.
  void Unpin(uint64_t key) { pins_.erase(key); }
  // For a closing endpoint, which no longer hears of regions that are closed.
  void StopPinning();

  [[gnu::noinline]] void OnRequest(Peer& peer, const Header& header, Bytes body);

  void ReleaseIdleMemory() { replies_.ReleaseIdleItems(); }

 private:
  // It is sent again until it is delivered or the peer is gone, since it may hold the only copy of
  // an atomic's result.
  struct Reply final : PacketRequest, Pooled<Reply> {
    Reply() : PacketRequest(Lane::kControl) {}
    void OnEnded(const Failure& failure) override;
    // Gives room for a result.
    char* AppendBytes(size_t size);

    RmaServer* owner = nullptr;
    std::vector<char> result;  // If it does not fit in the head.
  };

  RmaOutcome Serve(const Peer& peer, const Header& header, Bytes body, Reply& reply);
  RmaOutcome CheckAccess(const RmaRequest& request, const ExposedRegion* region) const;
  void Report(const Peer& peer, const Header& header, const RmaRequest& request,
              const ExposedRegion* region);
  // Null if it cannot be pinned.
  Region Pin(const ExposedRegion& region);
  // Pins the region at the first call. Empty if it cannot be pinned.
  RemoteKeys KeysOf(const ExposedRegion& region);

  const Options options_;
  const Address address_;
  MrCache& mr_cache_;
  std::unordered_map<uint64_t, Region> pins_;  // By key. Null where pinning has failed.
  bool may_pin_ = true;
  Pool<Reply> replies_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RMA_SERVER_H_
