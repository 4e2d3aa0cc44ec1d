// Finds out whether a peer has ended, and learns of its end later, for a channel that has no
// working connection to it: when the peer only ever sends, or has left the channel's rail. A peer
// has ended only if none of the rails has it. Its channel owns this.

#ifndef PROVIDER_CHANNEL_PEER_WATCH_H_
#define PROVIDER_CHANNEL_PEER_WATCH_H_

#include <memory>
#include <optional>
#include <vector>

#include "provider/rail/rail.h"

namespace xrcm::ofi {

class PeerWatch {
 public:
  explicit PeerWatch(const std::vector<Rail*>& fabric) : fabric_(fabric) {}
  // For a peer on this node, which need have no rail of the fabric in common with us. Call it
  // before the first Start.
  void AlsoAsk(Rail& local) { local_ = &local; }

  void NotePeerRails(uint8_t count, uint32_t names_hash) {
    peer_rail_count_ = count;
    peer_rail_names_hash_ = names_hash;
  }
  // Whether we or the peer have several. If so, it may leave the rails that we share and come back.
  bool either_has_several_rails() const { return fabric_.size() > 1 || peer_rail_count_ > 1; }

  // While it is, call Advance now and then.
  bool is_starting() const { return state_ == State::kStarting; }

  void Start() {
    if (state_ == State::kOff) state_ = State::kStarting;
  }
  // The peer has left a rail, and all are asked whether it has ended. Until they have answered,
  // the watch has a suspicion. False if it had one already.
  bool Suspect(const Failure& cause);
  bool has_suspicion() const { return suspicion_ != nullptr; }
  // The peer has shown that it lives, so the answers that have come so far are outdated.
  void AskAgainIfStarting() {
    if (is_starting()) Unwatch();
  }
  // Asks all rails, and stays with the first that has the peer. If none has it, returns why it
  // counts as ended. With `may_wait`, one that was never heard of does not count as ended while a
  // rail is closed here, since it may have only that one.
  std::optional<Failure> Advance(const Address& peer, bool may_wait);
  // Whether the peer has left the rail that it stayed with.
  bool IsPeerGone() const {
    return state_ == State::kOn && rail(watching_).IsPeerGone(routes_[watching_]);
  }
  // A rail that was closed may answer differently now.
  void ForgetAnswers() { answered_ = without_peer_ = 0; }
  void Stop();

  // These two describe the last search that found no peer. It may live on a rail that was not
  // asked.
  bool had_closed_rail() const { return had_closed_rail_; }
  bool AskedAllRailsOfPeer() const;

 private:
  enum class State : uint8_t { kOff, kStarting, kOn };

  size_t rail_count() const { return fabric_.size() + (local_ != nullptr ? 1 : 0); }
  Rail& rail(size_t index) const { return index < fabric_.size() ? *fabric_[index] : *local_; }
  void Unwatch();

  const std::vector<Rail*>& fabric_;
  Rail* local_ = nullptr;
  std::unique_ptr<Route[]> routes_;     // By rail, from the first Advance on.
  std::unique_ptr<Failure> suspicion_;  // Its cause.
  uint32_t peer_rail_names_hash_ = 0;
  uint8_t peer_rail_count_ = 0;  // 0 until it has been heard of.
  bool had_closed_rail_ = false;
  State state_ = State::kOff;
  uint8_t watching_ = 0;
  uint16_t answered_ = 0;  // A bit for each rail.
  uint8_t without_peer_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_PEER_WATCH_H_
