#include "provider/channel/peer_watch.h"

#include <bit>

#include "provider/rail/rail_names.h"

namespace xrcm::ofi {

bool PeerWatch::Suspect(const Failure& cause) {
  // A watch that is in place asks again: its route shows the peer's end only after the next poll.
  if (!is_starting()) Unwatch();
  state_ = State::kStarting;
  if (suspicion_) return false;
  suspicion_ = std::make_unique<Failure>(cause);
  return true;
}

std::optional<Failure> PeerWatch::Advance(const Address& peer, bool may_wait) {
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
      suspicion_.reset();
      return std::nullopt;
    }
    if (status == RailStatus::kPeerGone && i < fabric_.size()) ++without_peer_;
    if (status == RailStatus::kPeerGone || status == RailStatus::kFailed) answered_ |= 1U << i;
  }
  if (static_cast<size_t>(std::popcount(answered_)) != rail_count()) return std::nullopt;
  std::optional<Failure> end;
  if (without_peer_ != 0) {
    had_closed_rail_ = without_peer_ != fabric_.size();
    const bool may_appear = may_wait && had_closed_rail_ && peer_rail_count_ == 0;
    if (!may_appear) end = suspicion_ ? *suspicion_ : Failure{FI_EHOSTUNREACH, kPeerEnded};
  }
  Stop();
  return end;
}

bool PeerWatch::AskedAllRailsOfPeer() const {
  return !had_closed_rail_ &&
         (peer_rail_count_ <= 1 || AnySubsetHasHash(fabric_, peer_rail_names_hash_));
}

void PeerWatch::Stop() {
  Unwatch();
  suspicion_.reset();
  state_ = State::kOff;
}

void PeerWatch::Unwatch() {
  for (size_t i = 0; routes_ && i < rail_count(); ++i) rail(i).Unwatch(routes_[i]);
  routes_.reset();
  ForgetAnswers();
}

}  // namespace xrcm::ofi
