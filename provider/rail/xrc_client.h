// What one XRC rail has of libxrcm and the device: a client of the job's domain, a published queue
// with its buffers, and a sending side. With a client to itself, each rail of each endpoint has its
// own events and its own protection domain. The XrcRail owns it. One thread at a time.

#ifndef PROVIDER_RAIL_XRC_CLIENT_H_
#define PROVIDER_RAIL_XRC_CLIENT_H_

#include <xrcm/xrcm.h>

#include <memory>
#include <string>

#include "provider/memory/packet_buffers.h"
#include "provider/rail/closing.h"
#include "provider/rail/rail.h"
#include "provider/rail/receive_buffers.h"
#include "provider/rail/ring_claims.h"

namespace xrcm::ofi {

// What an endpoint publishes with its queue, so that a sender knows whom it has found. An endpoint
// that has several rails follows it with a PeerRail.
struct Greeting {
  uint32_t protocol = kProtocol;
  uint32_t version = kProtocolVersion;
  uint64_t id = 0;
};

// The id in a destination's greeting. 0 until it is resolved, or if that is not of this version.
uint64_t GreetedIdOf(xrcm_destination* destination);

inline Failure FromLibrary(int code) {
  return code == 0 ? Failure{} : Failure{code, xrcm_last_error()};
}

// The options for a call of libxrcm that waits for the daemon.
xrcm_options LibraryOptionsFor(const RailOptions& options);

class XrcClient final : public MemoryDevice {
 public:
  struct Options {
    RailOptions common;
    std::string rail_name;
    PeerRail place;  // Among the endpoint's rails.
  };

  explicit XrcClient(Options options);

  // The steps of opening, in this order. Each may wait for the daemon.
  Failure OpenDomain();
  Failure CreateQueues();
  // An address without an id is made here, with the service as its rank, or one that the daemon
  // picks.
  Failure PublishQueue(Address address);

  const Options& options() const { return options_; }
  const Address& address() const { return address_; }
  // The device's directory in sysfs.
  std::string device_path() const { return xrcm_context(domain())->device->ibdev_path; }
  xrcm_domain* domain() const { return domain_.get(); }
  xrcm_endpoint* endpoint() const { return endpoint_.get(); }
  ibv_cq* cq() const { return cq_.get(); }
  ibv_comp_channel* wake_ups() const { return wake_ups_.get(); }
  std::vector<int> event_fds() const { return {event_fd_, work_fd_, wake_ups_->fd}; }
  ReceiveBuffers& receive_buffers() { return receive_buffers_; }
  BouncePool& bounce_buffers() { return bounce_buffers_; }

  RailId rail_id() const override { return options_.place.id; }
  Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) override;

  // Counts the send QP to that node in the budget, before libxrcm creates it.
  void ClaimSendQueue(const std::string& node);
  void DestroyEndpoint() { endpoint_.reset(); }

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

  const Options options_;
  Address address_;
  int event_fd_ = -1;
  int work_fd_ = -1;

  // Each is destroyed before those above it.
  RingClaims ring_claims_;
  // The regions share it, since some outlive a rail whose device has gone.
  std::shared_ptr<xrcm_domain> domain_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> wake_ups_;
  Owned<ibv_cq, ibv_destroy_cq> cq_;
  ReceiveBuffers receive_buffers_;
  BouncePool bounce_buffers_;
  Owned<xrcm_queue, DestroyQueue> queue_;
  Owned<xrcm_endpoint, xrcm_destroy_endpoint> endpoint_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_XRC_CLIENT_H_
