// A read or a write that is split into *stripes*: consecutive parts of equal length, one for each
// rail. It ends when they all have, with the first failure. The RailSelector owns it. Used under
// the domain's lock.

#ifndef PROVIDER_CHANNEL_STRIPED_TRANSFER_H_
#define PROVIDER_CHANNEL_STRIPED_TRANSFER_H_

#include <list>
#include <vector>

#include "provider/channel/request.h"

namespace xrcm::ofi {

class StripedTransfer {
 public:
  using Owner = std::list<StripedTransfer>;

  // It removes itself from `owner` when it ends. Submit each of its stripes.
  static StripedTransfer& Add(Owner& owner, TransferRequest& whole, size_t stripes);
  // For Add only.
  StripedTransfer(Owner& owner, TransferRequest& whole, size_t stripes);

  TransferRequest& stripe(size_t index) { return stripes_[index]; }

 private:
  struct Stripe final : TransferRequest {
    void OnEnded(const Failure& failure) override;

    StripedTransfer* transfer = nullptr;
  };

  void OnStripeEnded(const Failure& failure);

  Owner& owner_;
  Owner::iterator place_;
  TransferRequest& whole_;
  std::vector<Stripe> stripes_;
  size_t unfinished_;
  Failure failure_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_STRIPED_TRANSFER_H_
