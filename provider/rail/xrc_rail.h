// The rail over XRC. It holds what one libfabric endpoint has of libxrcm and the device: a client
// of the job's domain, a published queue, and a sending side. With a client to itself, each
// endpoint has its own events and its own protection domain. Used under the domain's lock.

#ifndef PROVIDER_RAIL_XRC_RAIL_H_
#define PROVIDER_RAIL_XRC_RAIL_H_

#include <xrcm/xrcm.h>

#include <memory>
#include <span>

#include "provider/memory/packet_buffers.h"
#include "provider/rail/closing.h"
#include "provider/rail/rail.h"
#include "provider/rail/receive_buffers.h"
#include "provider/rail/ring_claims.h"

namespace xrcm::ofi {

class XrcRail final : public Rail {
 public:
  // The two functions of a RailDriver.
  static Failure Probe(const RailOptions& options, Address& own);
  static Failure Open(const RailOptions& options, Rails& rails);

  Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) override;

  const Address& address() const override { return address_; }
  RailStatus Connect(const Address& peer, Route& route) override;
  void Release(Route& route) override;
  bool IsPeerGone(Route route) const override;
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
  std::vector<int> event_fds() const override { return {event_fd_, work_fd_, wake_ups_->fd}; }
  void ArmWakeUp(WakeOn work) override;
  WakeOn armed_for() const override { return armed_for_; }
  void TakeEvents(Listener& listener) override;
  void StopTraffic() override { endpoint_.reset(); }

 private:
  template <auto kDestroy>
  struct Destroyer {
    template <typename T>
    void operator()(T* object) const {
      kDestroy(object);
    }
  };
  template <typename T, auto kDestroy>
  using Owned = std::unique_ptr<T, Destroyer<kDestroy>>;

  explicit XrcRail(const RailOptions& options) : options_(options) {}

  Failure OpenDomain();
  Failure OpenDomainOnceThePortIsUp();
  Failure CreateQueues();
  Failure PublishQueue();

  // `flags` are further ones for xrcm_resolve. With kOk, `id` is that in the peer's greeting, or 0
  // if it is not a greeting of this version.
  RailStatus ReadGreeting(const Address& peer, int flags, Route& route, uint64_t& id);
  RailStatus FindPeer(const Address& peer, int flags, Route& route);

  RailStatus PostTransfer(Route route, ibv_wr_opcode opcode, const Extent& extent,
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

  const RailOptions options_;
  Address address_;
  int event_fd_ = -1;
  int work_fd_ = -1;
  WakeOn armed_for_ = WakeOn::kNothing;
  Failure last_failure_;
  bool holding_posts_ = false;  // While Poll passes on a batch with a failed request in it.
  uint32_t empty_polls_ = 0;
  // What events have left for the next empty poll.
  bool must_rearm_ = false;
  bool missed_events_ = false;

  // Each is destroyed before those above it.
  RingClaims ring_claims_;
  Owned<xrcm_domain, CloseDomain> domain_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> wake_ups_;
  Owned<ibv_cq, ibv_destroy_cq> cq_;
  ReceiveBuffers receive_buffers_;
  BouncePool bounce_buffers_{*this, kMaxPacketSize};
  Owned<xrcm_queue, DestroyQueue> queue_;
  Owned<xrcm_endpoint, xrcm_destroy_endpoint> endpoint_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_XRC_RAIL_H_
