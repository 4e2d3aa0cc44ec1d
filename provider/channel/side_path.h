// A channel's path over a rail other than its current one. It probes that rail until it works, and
// then carries stripes. It keeps no order and never tries a stripe twice: what it cannot deliver
// goes to the channel's own backlog. The RailSelector owns it. Used under the domain's lock.

#ifndef PROVIDER_CHANNEL_SIDE_PATH_H_
#define PROVIDER_CHANNEL_SIDE_PATH_H_

#include "provider/channel/options.h"
#include "provider/channel/path.h"

namespace xrcm::ofi {

class SidePath {
 public:
  SidePath(Channel& channel, Rail& rail) : channel_(channel), path_(rail), probe_(*this) {}
  SidePath(const SidePath&) = delete;
  SidePath& operator=(const SidePath&) = delete;

  Rail& rail() const { return path_.rail(); }
  // A probe has been delivered, and nothing has failed since.
  bool works() const { return works_; }
  TimePoint failed_at() const { return failed_at_; }

  // Takes the next step towards `works`, if one is due.
  void Advance(TimePoint now);
  // Puts off the next try. A peer that lacks the rail is seldom asked for again.
  void NoteFailure(TimePoint now, bool peer_lacks_rail);

  bool CanCarry(const TransferRequest& transfer) const {
    return works_ && path_.ExtentWithKeys(transfer);
  }
  void Submit(TransferRequest& stripe);
  // For the verdicts on its requests.
  void OnDelivered(Request& request);
  void OnUndelivered(Request& request, Verdict verdict, const char* detail, TimePoint now);

  // These two need nothing to be in flight. The first is for a channel that moves to this rail.
  Path TakePath();
  void Close() { TakePath().Release(); }

 private:
  class Probe final : public OwnRequest {
   public:
    explicit Probe(SidePath& owner) : OwnRequest(Type::kProbe, owner.channel_) {}
    void OnEnded(const Failure&) override { side->OnDelivered(*this); }
  };

  void NotePosted(Request& request);
  void PostWaitingStripes();

  Channel& channel_;
  Path path_;
  Probe probe_;
  RequestList waiting_;  // Only while others are in flight, whose verdicts make room.
  uint32_t in_flight_ = 0;
  bool works_ = false;
  TimePoint failed_at_ = TimePoint::min();
  std::chrono::milliseconds pause_{0};  // From then until the next try.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_SIDE_PATH_H_
