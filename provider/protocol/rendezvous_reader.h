// The receiver's part of a rendezvous: it reads a large message from its sender's memory, and acks
// it. The MessageReceiver owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_
#define PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_

#include <array>
#include <functional>

#include "provider/memory/mr_cache.h"
#include "provider/protocol/ack_sender.h"

namespace xrcm::ofi {

class RendezvousReader {
 public:
  using Callback = std::function<void(const Failure&)>;

  RendezvousReader(MrCache& mr_cache, AckSender& acks) : mr_cache_(mr_cache), acks_(acks) {}

  // Reads as much of the message as fits, acks it, and calls `done`, perhaps before it returns.
  void ReadMessage(const Message& message, const IoVector& into, Callback done);

 private:
  // One read is in flight at a time. Each goes up to the end of a segment on either side.
  struct Transfer final : ReadRequest, Pooled<Transfer> {
    void OnEnded(const Failure& failure) override;
    // False if nothing is left to read.
    bool PrepareNextRead();

    RendezvousReader* owner = nullptr;
    Peer* peer = nullptr;
    uint64_t cookie = 0;
    Callback done;
    Regions regions;
    std::array<RemoteSegment, kMaxSegments> local, remote;  // What is left of each.
  };

  MrCache& mr_cache_;
  AckSender& acks_;
  Pool<Transfer> transfers_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_
