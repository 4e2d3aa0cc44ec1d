// Finds out whether a peer has ended, and learns of its end later, for a channel that has no
// working connection to it: when the peer only ever sends, or has left the channel's rail. A peer
// has ended only if none of the rails has it. Its channel owns this, and always passes the same
// rails.

#ifndef PROVIDER_CHANNEL_PEER_WATCH_H_
#define PROVIDER_CHANNEL_PEER_WATCH_H_

#include <memory>
#include <vector>

#include "provider/rail/rail.h"

namespace xrcm::ofi {

class PeerWatch {
 public:
  // While it is, call Advance now and then.
  bool is_starting() const { return state_ == State::kStarting; }

  void Start() {
    if (state_ == State::kOff) state_ = State::kStarting;
  }
  // Asks all rails, and stays with the first that has the peer. Returns 0, unless all have
  // answered and none has the peer. Then it returns how many of them reported it absent.
  size_t Advance(const std::vector<Rail*>& rails, const Address& peer);
  // Whether the peer has left the rail that it stayed with.
  bool IsPeerGone(const std::vector<Rail*>& rails) const {
    return state_ == State::kOn && rails[watching_]->IsPeerGone(routes_[watching_]);
  }
  void Stop(const std::vector<Rail*>& rails);

 private:
  enum class State : uint8_t { kOff, kStarting, kOn };

  std::unique_ptr<Route[]> routes_;  // By rail, from the first Advance on.
  State state_ = State::kOff;
  uint8_t watching_ = 0;
  RailSet answered_ = 0;
  uint8_t without_peer_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_PEER_WATCH_H_
