// Linux's part of librdmacm: event channels, ports, listeners, and the exchange of InfiniBand's
// connection messages. It touches no QP, because librdmacm makes every transition itself. It
// belongs to the broker's one thread, and never blocks.

#ifndef SIM_SOFTHCA_BROKER_CONNECTION_MANAGER_H_
#define SIM_SOFTHCA_BROKER_CONNECTION_MANAGER_H_

#include <sys/socket.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "sim/softhca/broker/event_queue.h"
#include "sim/softhca/broker/resources.h"
#include "sim/softhca/common/wire.h"

namespace softhca {

class ConnectionManager {
 public:
  // `backlog_epoll` is for the EventQueues.
  ConnectionManager(FabricRecord& fabric, int backlog_epoll)
      : fabric_(fabric), backlog_epoll_(backlog_epoll) {}

  // Serves a request on the connection with that key, which names its channel. Gives 0 or an errno.
  int Handle(uint64_t key, const ucred& peer, Call& call);

  // The connection has been closed. If it was a channel, its ids are destroyed.
  void Close(uint64_t key);

  // The device is about to go.
  void RemoveDevice(const DeviceRecord& device);

  // Acts on the timers that are due. Gives the milliseconds until the next, or -1.
  int RunTimers();

 private:
  struct Channel {
    Channel(int backlog_epoll, int node) : events(backlog_epoll), node(node) {}

    EventQueue<CmMessage> events;
    int node;
    std::set<uint32_t> ids;
  };

  enum class State : uint8_t {
    kBound,
    kListening,
    kRequestSent,
    kRequestReceived,
    kReplySent,
    kReplyReceived,
    kEstablished,
    kDisconnectSent,
    kDisconnectReceived,
    kTimeWait,
    kFinished,
  };

  // A node, a port space and a port.
  using Port = std::tuple<int, rdma_port_space, uint16_t>;
  // A device, and the device and number of a QP that is connected to it.
  using RemoteQp = std::tuple<const DeviceRecord*, const DeviceRecord*, uint32_t>;

  struct Id {
    bool IsDatagram() const { return qp_type == IBV_QPT_UD; }
    Port port() const { return {channel->node, space, local.port()}; }

    uint32_t handle;
    Channel* channel;
    State state;
    rdma_port_space space;
    ibv_qp_type qp_type;
    CmAddress local;
    const DeviceRecord* device;  // Null while it has only a wildcard address.
    bool reuses_address;
    bool one_family;
    // Linux drops the events of an id that a request has made, until the program accepts it.
    bool hidden;

    // For a listener, the ids of the requests that the program has not read. Each names it back.
    std::set<uint32_t> unread;
    size_t backlog;
    uint32_t listener;

    CmAddress remote;
    ibv_ah_attr path;
    uint32_t peer;
    std::optional<RemoteQp> remote_qp;
    CmOffer offer;  // Kept to be sent again.
    int retries;
    Clock::time_point due;
  };

  // connection_manager.cc: ids and ports. Those that give an int give 0 or an errno.
  int HandleId(Id& id, const Request& request);
  int Bind(Channel& channel, const ucred& peer, Call& call);
  std::optional<uint16_t> FreePort(int node, rdma_port_space space);
  int CheckPort(const Id& id, bool reuses_address);
  int Listen(Id& id, int64_t backlog);
  Id* FindListener(const DeviceRecord& device, const Id& caller);
  void Resolved(Channel& channel, const CmMessage& event);
  int Migrate(Channel& from, Call& call);
  void Move(Id& id, Channel& to);
  void MarkRead(Id& id);
  Id& Insert(Id id);
  void Destroy(uint32_t handle);
  Id* Find(uint32_t handle);
  static void Raise(const Id& id, rdma_cm_event_type type, int status = 0,
                    const CmOffer& offer = {});

  // connection_exchange.cc: what a program asks for, and what each message does on arrival.
  int Connect(Id& id, const Request& request);
  int Accept(Id& id, const CmOffer& offer);
  int Confirm(Id& id);
  int Reject(Id& id, int reason, CmOffer offer = {});
  int Notify(Id& id);
  int Disconnect(Id& id);
  void TakeLeave(Id& id);
  void Send(Id& id, State state);
  void Transmit(Id& id);
  void Expire(Id& id);
  void DeliverRequest(Id& caller, const DeviceRecord& device);
  void DeliverReply(Id& callee);
  void DeliverReady(const Id& caller);
  void DeliverReject(Id& to, int reason, CmOffer offer = {});
  void DeliverDisconnect(Id& from);
  void Disconnected(Id& id, int status);
  bool IsStale(const RemoteQp& qp);
  Id* ReachPeer(const Id& id);
  void Enter(Id& id, State state);
  void SetTimer(Id& id, Clock::duration time);

  FabricRecord& fabric_;
  const int backlog_epoll_;
  std::unordered_map<uint64_t, Channel> channels_;
  std::unordered_map<uint32_t, Id> ids_;
  std::set<std::pair<Port, uint32_t>> ports_;
  std::map<RemoteQp, uint32_t> remote_qps_;
  std::set<std::pair<Clock::time_point, uint32_t>> timers_;
  uint32_t ports_tried_ = 0;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_CONNECTION_MANAGER_H_
