// The receiver's part of a rendezvous: it fetches a matched message's payload from its sender, and
// acks it. It reads each piece that both sides can register, and asks for a copy of any other. The
// MessageReceiver owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_
#define PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_

#include <functional>
#include <map>
#include <utility>

#include "provider/memory/mr_cache.h"
#include "provider/protocol/control_sender.h"

namespace xrcm::ofi {

class RendezvousReader {
 public:
  using Callback = std::function<void(const Failure&)>;

  RendezvousReader(MrCache& mr_cache, ControlSender& control)
      : mr_cache_(mr_cache), control_(control) {}

  // Fetches as much of the message as fits, acks it, and calls `done`, perhaps before it returns.
  // From then on nothing writes to `into`.
  void ReadMessage(const Message& message, const IoVector& into, Callback done);

  // For a kOffer, a kData or a kAbort.
  void OnAnswer(Peer& peer, const Header& header, Bytes body);
  void OnPeerFailed(Peer& peer, const Failure& failure);

  size_t SurveyWaits(WaitList& waits);
  void ReleaseIdleMemory() {
    transfers_.ReleaseIdleItems();
    pulls_.ReleaseIdleItems();
  }

 private:
  // It has either one read in the channel, or one pull that awaits its turn or its answer.
  struct Transfer final : TransferRequest, Pooled<Transfer> {
    void OnEnded(const Failure& failure) override { owner->OnReadEnded(*this, failure); }

    RendezvousReader* owner = nullptr;
    Peer* peer = nullptr;  // Null once it has ended.
    WaitEntry wait;
    uint64_t cookie = 0;
    Callback done;
    IoVector rest;  // Of the buffer: what is still to be filled.
    size_t received = 0;
    size_t copy_until = 0;          // It asks for copies until it has received this much.
    RemoteSegment offer{};          // What is left of the sender's latest piece.
    PageRange registered;           // This side's latest piece.
    bool has_renewed_keys = false;  // Since its last read.
  };
  struct Pull final : PacketRequest, Pooled<Pull> {
    Pull() : PacketRequest(Lane::kControl) {}
    void OnEnded(const Failure& failure) override;

    RendezvousReader* owner = nullptr;
  };
  // By peer id and cookie.
  using Pulling = std::map<std::pair<uint64_t, uint64_t>, Transfer*>;

  void Continue(Transfer& transfer);
  // Whether the next byte of its buffer is registered, or can be.
  bool RegisterNextPiece(Transfer& transfer);
  void StartRead(Transfer& transfer);
  void OnReadEnded(Transfer& transfer, const Failure& failure);
  void CopyThisPiece(Transfer& transfer);
  void StartPull(Transfer& transfer);
  Transfer& EndPull(Pulling::iterator pull);
  void End(Transfer& transfer, const Failure& failure);

  MrCache& mr_cache_;
  ControlSender& control_;
  Pool<Transfer> transfers_;
  Pool<Pull> pulls_;
  Pulling pulling_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RENDEZVOUS_READER_H_
