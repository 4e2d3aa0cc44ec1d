#include "provider/channel/peer_watch.h"

#include <bit>

namespace xrcm::ofi {

size_t PeerWatch::Advance(const Address& peer) {
  if (!routes_) routes_ = std::make_unique<Route[]>(rail_count());
  for (size_t i = 0; i < rail_count(); ++i) {
    if ((answered_ >> i & 1) != 0) continue;
    const RailStatus status = rail(i).Watch(peer, routes_[i]);
    if (status == RailStatus::kOk) {
      for (size_t other = 0; other < rail_count(); ++other) {
        if (other != i) rail(other).Unwatch(routes_[other]);
      }
      state_ = State::kOn;
      watching_ = static_cast<uint8_t>(i);
      return 0;
    }
    if (status == RailStatus::kPeerGone && i < fabric_.size()) ++without_peer_;
    if (status == RailStatus::kPeerGone || status == RailStatus::kFailed) answered_ |= 1U << i;
  }
  if (static_cast<size_t>(std::popcount(answered_)) != rail_count()) return 0;
  const size_t count = without_peer_;
  Stop();
  return count;
}

void PeerWatch::Stop() {
  for (size_t i = 0; routes_ && i < rail_count(); ++i) rail(i).Unwatch(routes_[i]);
  routes_.reset();
  state_ = State::kOff;
  ForgetAnswers();
}

}  // namespace xrcm::ofi
