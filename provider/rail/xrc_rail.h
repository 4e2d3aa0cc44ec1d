// The rail over XRC: it turns routes, posts and verdicts into calls of libxrcm. Used under the
// domain's lock, once it is open.

#ifndef PROVIDER_RAIL_XRC_RAIL_H_
#define PROVIDER_RAIL_XRC_RAIL_H_

#include <xrcm/xrcm.h>

#include <span>

#include "provider/rail/rail.h"
#include "provider/rail/resolve_ahead.h"
#include "provider/rail/xrc_client.h"

namespace xrcm::ofi {

class XrcRail final : public Rail {
 public:
  // To open it, open the client's domain and then call StartReceiving, which is as
  // XrcClient::PublishQueue.
  explicit XrcRail(XrcClient::Options options) : client_(std::move(options)) {}
  XrcClient& client() { return client_; }
  Failure StartReceiving(const Address& address);

  // One of several rails does not report the loss of its domain or device by OnBroken, but here.
  const Failure& loss() const { return loss_; }
  bool HasGivenAllVerdicts() const { return xrcm_flush(client_.endpoint()) == 0; }

  RailId rail_id() const override { return client_.rail_id(); }
  Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) override {
    return client_.ExposeMemory(bytes, access, remote_offset);
  }

  const Address& address() const override { return client_.address(); }
  bool ShareCounters(xrcm_counters& counters) override {
    return xrcm_share_counters(client_.domain(), &counters) == 0;
  }
  RailStatus Connect(const Address& peer, Route& route) override;
  void Release(Route& route) override;
  bool IsPeerGone(Route route) const override;
  PeerRail PeerRailOf(Route route) const override;
  RailStatus Watch(const Address& peer, Route& route) override;
  void Unwatch(Route& route) override { Release(route); }
  RailStatus LookUpService(Address& address, bool wait, Route& route) override;
  Blocking FindBlocking(Route route) override;
  bool Cut(Route route) override;
  RailStatus PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) override;
  RailStatus PostRead(Route route, const Extent& extent, RailRequest& request) override;
  RailStatus PostWrite(Route route, const Extent& extent, RailRequest& request) override;
  RailStatus PostProbe(Route route, RailRequest& request) override;
  const Failure& last_failure() const override { return last_failure_; }
  bool Poll(Listener& listener) override;
  std::vector<int> event_fds() const override { return client_.event_fds(); }
  void ArmWakeUp(WakeOn work) override;
  WakeOn armed_for() const override { return low_event_paused_ ? WakeOn::kNothing : armed_for_; }
  void TakeEvents(Listener& listener) override;
  void StopTraffic() override { client_.DestroyEndpoint(); }

 private:
  bool is_one_of_several() const { return client_.options().place.rail_count > 1; }

  // `flags` are further ones for xrcm_resolve. With kOk, `id` is that in the peer's greeting, or 0
  // if it is not a greeting of this version.
  RailStatus ReadGreeting(const Address& peer, int flags, Route& route, uint64_t& id);
  RailStatus FindPeer(const Address& peer, int flags, Route& route);

  RailStatus PostTransfer(Route route, ibv_wr_opcode opcode, const Extent& extent,
                          RailRequest& request);
  [[gnu::noinline]] RailStatus BuildAndPostSend(Route route, Bytes head, const IoVector& tail,
                                                RailRequest& request);
  RailStatus Post(Route route, ibv_send_wr& work);
  // Turns an errno of libxrcm into a status, and notes its cause.
  RailStatus StatusFor(int code);
  [[gnu::noinline]] RailStatus StatusOfRefusedPost(Route route, int code);
  // Out of line, so that an empty poll saves no registers for it.
  [[gnu::noinline]] void PassOnBatch(std::span<const xrcm_completion> batch, Listener& listener);
  void PassOnPacket(const ibv_wc& wc, Listener& listener);
  void PassOnVerdict(const xrcm_completion& completion, Listener& listener);
  bool FollowUpEvents(Listener& listener);
  [[gnu::noinline]] void ReportFailedPoll(int code, Listener& listener);
  void ReportLoss(Failure failure, Listener& listener);

  XrcClient client_;
  ResolveAhead ahead_{client_};
  // The request of every small packet that wakes nobody. Building one each time costs more than
  // its stores, because libxrcm's wider loads must then wait for them.
  ibv_sge plain_part_ = {};
  ibv_send_wr plain_send_ = {.sg_list = &plain_part_,
                             .num_sge = 1,
                             .opcode = IBV_WR_SEND,
                             .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  WakeOn armed_for_ = WakeOn::kNothing;
  Failure last_failure_;
  Failure loss_;
  bool holding_posts_ = false;  // While Poll passes on a batch with a failed request in it.
  uint32_t empty_polls_ = 0;
  // What events have left for the next empty poll.
  bool must_rearm_ = false;
  bool low_event_paused_ = false;  // Until the next ArmWakeUp.
  bool missed_events_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_XRC_RAIL_H_
