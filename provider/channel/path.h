// A *path* is one rail together with its route to one peer. A channel has one for its ordered
// traffic, and each of its side paths has another. A plain value, used under the domain's lock.

#ifndef PROVIDER_CHANNEL_PATH_H_
#define PROVIDER_CHANNEL_PATH_H_

#include <optional>

#include "provider/channel/request.h"

namespace xrcm::ofi {

class Path {
 public:
  explicit Path(Rail& rail) : rail_(&rail) {}

  Rail& rail() const { return *rail_; }
  Route route() const { return route_; }
  bool connected() const { return connected_; }
  // The other end, once it is connected.
  PeerRail peer_rail() const { return peer_rail_; }
  // Whether the peer has left this rail. It may live on, on another.
  bool IsPeerGone() const { return connected_ && rail_->IsPeerGone(route_); }

  RailStatus Connect(const Address& peer) {
    const RailStatus status = rail_->Connect(peer, route_);
    connected_ = status == RailStatus::kOk;
    if (connected_) peer_rail_ = rail_->PeerRailOf(route_);
    return status;
  }
  // It must have nothing in flight.
  void Release() {
    rail_->Release(route_);
    connected_ = false;
  }

  // Nothing if the transfer lacks a key for either end of this path.
  std::optional<Extent> ExtentWithKeys(const TransferRequest& transfer) const {
    const std::optional<uint32_t> rkey =
        (transfer.whole != nullptr ? *transfer.whole : transfer).remote_keys.On(peer_rail_.id);
    const std::optional<uint32_t> lkey =
        transfer.region ? transfer.region->lkeys.On(rail_->rail_id()) : std::nullopt;
    if (!rkey || (!lkey && transfer.size > kMaxBouncedSize)) return std::nullopt;
    return Extent{transfer.local, transfer.remote_address, transfer.size, *rkey, lkey};
  }
  RailStatus PostTransfer(const Extent& extent, TransferRequest& transfer) const {
    return transfer.type == Request::Type::kWrite ? rail_->PostWrite(route_, extent, transfer)
                                                  : rail_->PostRead(route_, extent, transfer);
  }

 private:
  Rail* rail_;
  Route route_;
  PeerRail peer_rail_;
  bool connected_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_PATH_H_
