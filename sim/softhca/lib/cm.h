// librdmacm's objects, which the cm_*.cc files share. The broker plays the kernel's part. As in
// librdmacm, any thread may use a channel, and the program orders its calls on one id.

#ifndef SIM_SOFTHCA_LIB_CM_H_
#define SIM_SOFTHCA_LIB_CM_H_

#include <rdma/rdma_verbs.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "sim/softhca/common/wire.h"
#include "sim/softhca/lib/node.h"

namespace softhca {

struct CmId;

struct CmChannel : rdma_event_channel {
  Node* node;
  uint64_t key;  // The broker's name for it.
  Fd commands;
  Fd events;
  std::atomic<int> readers;  // The threads that are waiting for an event.
  // Guards `ids` and both sockets: the broker reads `events` too, to take some back.
  std::mutex mutex;
  std::unordered_map<uint32_t, CmId*> ids;
};

// What the ids of one process share on a device. The context stays open, and the PD and the XRC
// domain go with the last id.
struct CmDevice {
  const DeviceRecord* record;
  ibv_context* verbs;
  int users;
  ibv_pd* pd;
  ibv_xrcd* xrcd;
};

struct CmId : rdma_cm_id {
  // How far this process has seen the id come.
  enum Stage : uint8_t {
    kIdle,
    kBound,
    kListening,
    kAddressResolved,
    kRouteResolved,
    kCalling,
    kPaired,  // The other end's offer is known.
    kEnded,
  };

  static CmId& Of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }
  CmChannel& line() const { return *static_cast<CmChannel*>(channel); }

  // The kernel takes the program's word for the type only in RDMA_PS_IB.
  ibv_qp_type KernelQpType() const {
    return ps == RDMA_PS_IB ? qp_type : ps == RDMA_PS_TCP ? IBV_QPT_RC : IBV_QPT_UD;
  }
  bool IsDatagram() const { return KernelQpType() == IBV_QPT_UD; }

  // Has the broker run a command on this id.
  Reply Command(Request request);
  // Without a channel of the program's, waits for the next event and gives its status as an errno.
  int Complete();

  Node* node;
  uint32_t handle;
  bool synchronous;  // It has a channel of its own.
  Stage stage;
  CmDevice* device;          // Once it is bound to one.
  const DeviceRecord* peer;  // Once its address is resolved.
  ibv_sa_path_rec path;

  // rdma_set_option's.
  uint8_t tos;
  bool reuses_address;
  std::optional<bool> one_family;
  std::optional<uint8_t> ack_timeout;

  // What its QP is to be given. Each end has the other's rnr_retry_count.
  uint32_t remote_qpn;
  uint32_t receive_psn;
  uint32_t send_psn;
  uint8_t responder_resources;
  uint8_t initiator_depth;
  uint8_t retry_count;
  uint8_t rnr_retry_count;
  bool failed_to_connect;

  // For a listener from rdma_create_ep: the QP that each request gets.
  std::optional<ibv_qp_init_attr> request_qp;

  std::mutex mutex;  // Guards the count.
  std::condition_variable acknowledged;
  uint32_t unacknowledged;
};

// Those that give an int give 0 or an errno.

// cm_devices.cc. librdmacm needs a device, and fails with ENODEV before anything else without one.
Node* NodeWithDevice();
int AttachDevice(CmId& id, int rail);
void DetachDevice(CmId& id);
// Null with errno on failure.
ibv_xrcd* DefaultDomain(CmDevice& device);

// cm_events.cc. Null with errno on failure.
CmId* CreateId(rdma_event_channel* channel, void* context, rdma_port_space space, ibv_qp_type type);

// cm_address.cc
int BindAddress(CmId& id, const CmAddress& address);
// Gives a new id the addresses and the route of the request that has made it.
int AdoptRoute(CmId& id, const CmMessage& request);
ibv_ah_attr AddressVector(const CmId& id);

// cm_connection.cc. Takes in the other end's request or reply.
void Pair(CmId& id, const CmOffer& theirs);
// Makes the QP ready, if the id has one, and confirms the reply.
int Confirm(CmId& id);

// cm_qp.cc. Both do nothing for an id without a QP.
int MakeQpReady(CmId& id, bool serves_reads);
int FailQp(CmId& id);

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_CM_H_
