// A rail over one port of a FakeFabric, for tests. It throws std::logic_error if its caller breaks
// a rule of rail.h. One thread at a time.

#ifndef PROVIDER_RAIL_FAKE_RAIL_H_
#define PROVIDER_RAIL_FAKE_RAIL_H_

#include "provider/rail/fake_fabric.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

class FakeRail final : public Rail {
 public:
  FakeRail(FakeFabric& fabric, FakeFabric::Port& port) : fabric_(fabric), port_(port) {}
  // Its host dies with it.
  ~FakeRail() override;

  // Adds a host to an automatic fabric, and gives its first rail.
  static Failure Open(FakeFabric& fabric, Rails& rails);

  FakeFabric::Port& port() { return port_; }

  RailId rail_id() const override { return port_.present ? port_.id : RailId{port_.id.index, 0}; }
  Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) override;

  const Address& address() const override { return port_.host->address; }
  RailRole role() const override { return port_.role; }
  RailStatus Connect(const Address& peer, Route& route) override;
  void Release(Route& route) override;
  bool IsPeerGone(Route route) const override;
  PeerRail PeerRailOf(Route route) const override;
  RailStatus Watch(const Address& peer, Route& route) override;
  void Unwatch(Route& route) override;
  Blocking FindBlocking(Route route) override;
  bool Cut(Route route) override;
  RailStatus PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) override;
  RailStatus PostRead(Route route, const Extent& extent, RailRequest& request) override;
  RailStatus PostWrite(Route route, const Extent& extent, RailRequest& request) override;
  RailStatus PostProbe(Route route, RailRequest& request) override;
  const Failure& last_failure() const override { return last_failure_; }
  bool Poll(Listener& listener) override;
  std::vector<int> event_fds() const override { return {port_.event_fd.get()}; }
  void ArmWakeUp(WakeOn work) override;
  WakeOn armed_for() const override;
  void TakeEvents(Listener& listener) override;
  void StopTraffic() override;

 private:
  RailStatus Post(Route route, FakeFabric::Work work);
  RailStatus Refuse(RailStatus status, int code, const char* reason);

  FakeFabric& fabric_;
  FakeFabric::Port& port_;
  Failure last_failure_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_FAKE_RAIL_H_
