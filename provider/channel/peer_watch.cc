#include "provider/channel/peer_watch.h"

#include <bit>

namespace xrcm::ofi {

size_t PeerWatch::Advance(const std::vector<Rail*>& rails, const Address& peer) {
  if (!routes_) routes_ = std::make_unique<Route[]>(rails.size());
  for (size_t i = 0; i < rails.size(); ++i) {
    if ((answered_ >> i & 1) != 0) continue;
    const RailStatus status = rails[i]->Watch(peer, routes_[i]);
    if (status == RailStatus::kOk) {
      for (size_t other = 0; other < rails.size(); ++other) {
        if (other != i) rails[other]->Unwatch(routes_[other]);
      }
      state_ = State::kOn;
      watching_ = static_cast<uint8_t>(i);
      return 0;
    }
    if (status == RailStatus::kPeerGone) ++without_peer_;
    if (status == RailStatus::kPeerGone || status == RailStatus::kFailed) answered_ |= 1U << i;
  }
  if (std::popcount(answered_) != std::ssize(rails)) return 0;
  const size_t count = without_peer_;
  Stop(rails);
  return count;
}

void PeerWatch::Stop(const std::vector<Rail*>& rails) {
  for (size_t i = 0; routes_ && i < rails.size(); ++i) rails[i]->Unwatch(routes_[i]);
  *this = {};
}

}  // namespace xrcm::ofi
