#include "provider/channel/striped_transfer.h"

#include "provider/channel/channel.h"
#include "provider/channel/side_path.h"

namespace xrcm::ofi {

StripedTransfer& StripedTransfer::Add(Owner& owner, TransferRequest& whole, size_t stripes) {
  StripedTransfer& added = owner.emplace_front(owner, whole, stripes);
  added.place_ = owner.begin();
  return added;
}

StripedTransfer::StripedTransfer(Owner& owner, TransferRequest& whole, size_t stripes)
    : owner_(owner), whole_(whole), stripes_(stripes), unfinished_(stripes) {
  // Whole cache lines, so that in an aligned buffer no two adapters write to the same one.
  const uint32_t share = (whole.size / stripes) & ~uint32_t{63};
  for (uint32_t offset = 0; Stripe & stripe : stripes_) {
    stripe.transfer = this;
    stripe.type = whole.type;
    stripe.delays_close = false;  // The whole does that.
    stripe.local = whole.local + offset;
    stripe.size = &stripe == &stripes_.back() ? whole.size - offset : share;
    stripe.region = whole.region;
    stripe.remote_address = whole.remote_address + offset;
    stripe.whole = &whole;
    offset += share;
  }
}

void StripedTransfer::Stripe::OnEnded(const Failure& failure) {
  if (side != nullptr) side->OnDelivered(*this);
  transfer->OnStripeEnded(failure);
}

void StripedTransfer::OnStripeEnded(const Failure& failure) {
  if (!failure_) failure_ = failure;
  if (--unfinished_ != 0) return;
  // The stripes let go of the region first, since the whole's owner may register the next at once.
  TransferRequest& whole = whole_;
  const Failure outcome = std::move(failure_);
  owner_.erase(place_);
  whole.channel->EndRequest(whole, outcome);
}

}  // namespace xrcm::ofi
