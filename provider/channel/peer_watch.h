// Learns of a peer's end for a channel that is not connected to it, as when the peer only ever
// sends. Its channel owns it, and always passes the same rail.

#ifndef PROVIDER_CHANNEL_PEER_WATCH_H_
#define PROVIDER_CHANNEL_PEER_WATCH_H_

#include "provider/rail/rail.h"

namespace xrcm::ofi {

class PeerWatch {
 public:
  // While it is, call Advance now and then.
  bool is_starting() const { return state_ == State::kStarting; }

  void Start() {
    if (state_ == State::kOff) state_ = State::kStarting;
  }
  // True if the peer is gone already.
  bool Advance(Rail& rail, const Address& peer) {
    const RailStatus status = rail.Watch(peer, route_);
    if (status == RailStatus::kOk) state_ = State::kOn;
    if (status == RailStatus::kPeerGone || status == RailStatus::kFailed) Stop(rail);
    return status == RailStatus::kPeerGone;
  }
  bool IsPeerGone(const Rail& rail) const {
    return state_ == State::kOn && rail.IsPeerGone(route_);
  }
  void Stop(Rail& rail) {
    rail.Unwatch(route_);
    state_ = State::kOff;
  }

 private:
  enum class State : uint8_t { kOff, kStarting, kOn };

  Route route_;
  State state_ = State::kOff;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_PEER_WATCH_H_
