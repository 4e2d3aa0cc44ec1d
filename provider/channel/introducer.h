// The request that tells a peer whose packets follow, which sequence numbers it should have by now,
// and which will never come because their packets have failed. Its channel owns it, and posts it
// ahead of any later packet.

#ifndef PROVIDER_CHANNEL_INTRODUCER_H_
#define PROVIDER_CHANNEL_INTRODUCER_H_

#include "provider/channel/request.h"

namespace xrcm::ofi {

class Introducer final : public OwnRequest {
 public:
  explicit Introducer(Channel& owner) : OwnRequest(Type::kIntroduction, owner) {}

  // One range is enough: no later packet is delivered before the introduction that goes ahead of
  // it, so whatever else fails meanwhile continues the range.
  void NoteGivenUp(uint32_t sequence) {
    if (given_up_ == 0) first_given_up_ = sequence;
    given_up_ = sequence - first_given_up_ + 1;
  }

  // The next introduction names this packet. So the peer notices if its adapter has lost it, even
  // if no later packet follows.
  void NoteDelivered(uint32_t sequence) { last_delivered_ = sequence; }

  // Tells the peer which of its rails has failed, so that it need not wait for its own retries.
  // `rail` is in the peer's numbering.
  void NoteFailedRail(RailId rail) { failed_rails_ |= SetOf(rail); }

  // Adds the gap and the failed rails to the endpoint's introduction. The rail that carries it may
  // have failed before, but works if it arrives.
  Introduction Complete(Introduction introduction, RailId carrier) const {
    introduction.header.sequence = first_given_up_;
    introduction.header.data = uint64_t{last_delivered_} << 32 | given_up_;
    introduction.header.flags = failed_rails_ & ~SetOf(carrier);
    return introduction;
  }

  // It ends only by being delivered.
  void OnEnded(const Failure&) override { given_up_ = failed_rails_ = 0; }

 private:
  uint32_t last_delivered_ = 0;
  uint32_t first_given_up_ = 0;
  uint32_t given_up_ = 0;
  RailSet failed_rails_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_INTRODUCER_H_
