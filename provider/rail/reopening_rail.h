// One of an endpoint's several XRC rails. It stands in for an XrcRail that may be missing: one that
// could not be opened with the others, or whose device has gone. Meanwhile it refuses as if its
// link were down, and tries to open the rail again. The endpoint breaks only with its last open
// rail.
//
// The endpoint owns it, and uses it under the domain's lock. Opening and closing wait for the
// daemon, so each try has a short-lived thread.

#ifndef PROVIDER_RAIL_REOPENING_RAIL_H_
#define PROVIDER_RAIL_REOPENING_RAIL_H_

#include <pthread.h>

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "base/fd.h"
#include "provider/rail/xrc_rail.h"

namespace xrcm::ofi {

class ReopeningRail final : public Rail {
 public:
  // What the rails of one endpoint share.
  struct Group {
    Address address;
    std::vector<int> cpus;  // Those that the endpoint was opened on.
    size_t open_rails = 0;
  };

  ReopeningRail(XrcClient::Options options, std::shared_ptr<Group> group, RailRole role)
      : options_(std::move(options)), group_(std::move(group)), role_(role) {}
  ~ReopeningRail() override;

  // Call it once: with a rail that is open, or with none and the reason.
  Failure Start(std::unique_ptr<XrcRail> rail, const Failure& reason);

  RailId rail_id() const override;
  Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) override;

  const Address& address() const override { return group_->address; }
  RailRole role() const override { return {role_.preference, role_.stripes, options_.rail_name}; }
  bool ShareCounters(xrcm_counters& counters) override {
    return open_ && rail_->ShareCounters(counters);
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
  const Failure& last_failure() const override;
  bool Poll(Listener& listener) override;
  std::vector<int> event_fds() const override { return {events_.get()}; }
  void ArmWakeUp(WakeOn work) override;
  WakeOn armed_for() const override { return open_ ? rail_->armed_for() : WakeOn::kAnyWork; }
  void TakeEvents(Listener& listener) override;
  void StopTraffic() override;

 private:
  // What a route's handle points to. The XrcRail's own route is emptied when that rail goes.
  struct Handle {
    Route inner;
    std::list<Handle>::iterator place;
  };

  static Route InnerOf(Route route) { return static_cast<Handle*>(route.handle)->inner; }
  Route& MakeInner(Route& route);
  bool TakesPosts(Route route) const { return open_ && InnerOf(route).handle != nullptr; }

  Failure Install(std::unique_ptr<XrcRail> rail);
  void NoticeLoss(Listener& listener);
  void SetTimer(std::chrono::nanoseconds delay) const;
  void StartTry();
  void RunTry();
  void FinishTry();

  XrcClient::Options options_;
  const std::shared_ptr<Group> group_;
  RailRole role_;
  bool has_been_open_ = false;
  // An epoll descriptor, which stays the same while the rail's own come and go.
  Fd events_;
  Fd timer_;

  // After a loss it stays for a while, to pass on its last verdicts and packets.
  std::unique_ptr<XrcRail> rail_;
  bool open_ = false;
  bool drained_ = false;
  Failure outage_ = {ENETDOWN};
  std::list<Handle> handles_;

  std::chrono::milliseconds pause_{0};  // Before the next try.
  std::optional<pthread_t> thread_;
  // The thread's until it sets `try_ended_`: the rail to close, and then the new one, if any.
  std::unique_ptr<XrcRail> handed_over_;
  std::atomic<bool> try_ended_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_REOPENING_RAIL_H_
