// Finds out whether a peer has ended, and learns of its end later, for a channel that has no
// working connection to it: when the peer only ever sends, or has left the channel's rail. A peer
// has ended only if none of the rails has it. Its channel owns this.

#ifndef PROVIDER_CHANNEL_PEER_WATCH_H_
#define PROVIDER_CHANNEL_PEER_WATCH_H_

#include <memory>
#include <vector>

#include "provider/rail/rail.h"

namespace xrcm::ofi {

class PeerWatch {
 public:
  explicit PeerWatch(const std::vector<Rail*>& fabric) : fabric_(fabric) {}
  // For a peer on this node, which need have no rail of the fabric in common with us. Call it
  // before the first Start.
  void AlsoAsk(Rail& local) { local_ = &local; }

  // While it is, call Advance now and then.
  bool is_starting() const { return state_ == State::kStarting; }

  void Start() {
    if (state_ == State::kOff) state_ = State::kStarting;
  }
  void RestartIfStarting() {
    if (!is_starting()) return;
    Stop();
    Start();
  }
  // Asks all rails, and stays with the first that has the peer. Returns 0, unless all have
  // answered and none has the peer. Then it returns how many of the fabric's reported it absent.
  size_t Advance(const Address& peer);
  // Whether the peer has left the rail that it stayed with.
  bool IsPeerGone() const {
    return state_ == State::kOn && rail(watching_).IsPeerGone(routes_[watching_]);
  }
  // A rail that was closed may answer differently now.
  void ForgetAnswers() { answered_ = without_peer_ = 0; }
  void Stop();

 private:
  enum class State : uint8_t { kOff, kStarting, kOn };

  size_t rail_count() const { return fabric_.size() + (local_ != nullptr ? 1 : 0); }
  Rail& rail(size_t index) const { return index < fabric_.size() ? *fabric_[index] : *local_; }

  const std::vector<Rail*>& fabric_;
  Rail* local_ = nullptr;
  std::unique_ptr<Route[]> routes_;  // By rail, from the first Advance on.
  State state_ = State::kOff;
  uint8_t watching_ = 0;
  uint16_t answered_ = 0;  // A bit for each rail.
  uint8_t without_peer_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_PEER_WATCH_H_
