// The sender's part of a rendezvous: it registers the payload piece by piece for the receiver to
// read, and sends copies of what it cannot register. It never waits for pinned memory, so no send
// depends on the end of another. The MessageSender owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_RENDEZVOUS_SERVER_H_
#define PROVIDER_PROTOCOL_RENDEZVOUS_SERVER_H_

#include "provider/protocol/send_table.h"

namespace xrcm::ofi {

class RendezvousServer {
 public:
  RendezvousServer(MrCache& mr_cache, SendTable& sends, ControlSender& control)
      : mr_cache_(mr_cache), sends_(sends), control_(control) {}

  // Turns a send that has its header, and has not been posted, into the envelope of `payload`.
  void MakeEnvelope(Send& send, Peer& peer, IoVector payload);
  void OnPull(Peer& peer, const Header& header, Bytes body);

  void ReleaseIdleMemory() { answers_.ReleaseIdleItems(); }

 private:
  // A kOffer or a kData.
  struct Answer final : PacketRequest, Pooled<Answer> {
    Answer() : PacketRequest(Lane::kControl) {}
    void OnEnded(const Failure& failure) override;

    RendezvousServer* owner = nullptr;
    Send* send = nullptr;
  };

  // Registers the start of `rest`. The segment is empty if the payload is small, or cannot be
  // pinned.
  RemoteSegment OfferPiece(Send& send, const IoVector& rest, MrCache::Hold hold);
  void SendCopies(Send& send, size_t offset, const IoVector& rest);
  Answer& NewAnswer(Send& send, PacketKind kind, size_t offset, uint16_t flags);

  MrCache& mr_cache_;
  SendTable& sends_;
  ControlSender& control_;
  Pool<Answer> answers_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_RENDEZVOUS_SERVER_H_
