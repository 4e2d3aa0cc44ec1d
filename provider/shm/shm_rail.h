// The rail to the endpoints of this node, through shared memory. A packet is delivered once it is
// in its receiver's ring, and a read is one copy by the kernel, so each request is over when its
// post returns and the next poll gives the verdict. It uses no device and no daemon. Used under the
// domain's lock. docs/shared-memory.md has the design.

#ifndef PROVIDER_SHM_SHM_RAIL_H_
#define PROVIDER_SHM_SHM_RAIL_H_

#include <memory>
#include <string>
#include <vector>

#include "provider/shm/buffer_pool.h"
#include "provider/shm/inbox.h"
#include "provider/shm/peer_table.h"

namespace xrcm::ofi::shm {

class ShmRail final : public Rail {
 public:
  struct Options {
    Address address;
    // Endpoints share memory only if they have the same scope, node name and user.
    std::string scope;
    bool single_copy = true;  // Otherwise every read is rejected.
  };

  static Failure Open(const Options& options, std::unique_ptr<Rail>& out);
  ~ShmRail() override { StopTraffic(); }

  // The name of the abstract socket on which that endpoint listens.
  static std::string SocketName(const Options& options);

  // Nothing needs to be registered for this rail, and nothing can be.
  Region RegisterMemory(PageRange range, Access access) override;
  Region ExposeMemory(PageRange bytes, Access access, uint64_t) override {
    return RegisterMemory(bytes, access);
  }

  const Address& address() const override { return address_; }
  RailStatus Connect(const Address& peer, Route& route) override;
  void Release(Route& route) override;
  bool IsPeerGone(Route route) const override;
  RailStatus Watch(const Address& peer, Route& route) override;
  void Unwatch(Route& route) override;
  // Each peer has a ring of its own.
  Blocking FindBlocking(Route) override { return Blocking::kNothing; }
  bool Cut(Route) override { return false; }
  RailStatus PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) override;
  bool TryDeliver(Route route, std::span<const char, kPacketHeaderSize> head, Bytes body) override;
  RailStatus PostRead(Route route, const Extent& extent, RailRequest& request) override;
  // Always rejected: a writer that is stopped could write after the memory's owner has reused it.
  RailStatus PostWrite(Route route, const Extent& extent, RailRequest& request) override;
  RailStatus PostProbe(Route route, RailRequest& request) override;
  const Failure& last_failure() const override { return last_failure_; }
  bool Poll(Listener& listener) override;
  std::vector<int> event_fds() const override { return {peers_.event_fd()}; }
  void ArmWakeUp(WakeOn work) override;
  WakeOn armed_for() const override { return armed_for_; }
  void TakeEvents(Listener& listener) override;
  // This rail may still be used afterwards. It passes on its verdicts, and no more packets.
  void StopTraffic() override { peers_.HangUpOnAll(); }

 private:
  // A request that is over, and whose verdict is yet to be passed on.
  struct Finished {
    RailRequest* request;
    LocalPeer* rejected_by;  // Null if it was delivered.
  };

  ShmRail(const Options& options, UninheritedFd file, Mapping<Segment> segment,
          Mapping<uint64_t> private_id);

  bool CanPost(const LocalPeer& peer) const;
  [[gnu::noinline]] RailStatus StatusOfRefusal(const LocalPeer& peer);
  bool WritePacket(LocalPeer& peer, Bytes head, const IoVector& tail);
  [[gnu::noinline]] bool DeliverAnySize(LocalPeer& peer, Bytes head, Bytes body);
  [[gnu::noinline]] bool WriteToBuffer(LocalPeer& peer, Bytes head, const IoVector& tail);
  // `rejection` is null, or its reason.
  RailStatus Finish(LocalPeer& peer, RailRequest& request, const char* rejection, WakeOn urgency);
  [[gnu::noinline]] bool PassOnAll(Listener& listener);
  void PassOnVerdicts(Listener& listener);
  void PublishWakeUp();

  const Address address_;
  const bool single_copy_;
  const UninheritedFd file_;
  const Mapping<Segment> segment_;
  const Mapping<uint64_t> private_id_;
  Inbox inbox_;
  std::vector<Finished> finished_;
  WakeOn armed_for_ = WakeOn::kNothing;
  bool woke_self_ = false;  // Since it was armed.
  uint64_t armings_ = 0;
  BufferPool buffers_;
  PeerTable peers_;
  Failure last_failure_;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_SHM_RAIL_H_
