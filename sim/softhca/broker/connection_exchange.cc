// The ConnectionManager's exchanges: request, reply and ready; reject; and the two messages that
// disconnect. A message arrives at once, or is lost if the fabric has no way to its port. One that
// expects an answer is sent again until its retries are used up.

#include <cerrno>

#include "sim/softhca/broker/connection_manager.h"
#include "sim/softhca/common/address.h"

namespace softhca {
namespace {

// How Linux turns InfiniBand's powers of two into time.
constexpr std::chrono::milliseconds TimeOf(int power) {
  return std::chrono::milliseconds(1 << (power - 8));
}

constexpr int kCmRetries = 15;
constexpr auto kLookupTimeout = TimeOf(20);
constexpr auto kAnswerTimeout = TimeOf(20) + 2 * TimeOf(kPacketLifetime);
// A request that arrives twice is told to be patient.
constexpr auto kPatientTimeout = TimeOf(24) + TimeOf(kAckTimeout);

// The status of RDMA_CM_EVENT_UNREACHABLE after a lookup.
constexpr int kLookupUnsupported = 1;
constexpr int kLookupRejected = 2;

// The type of the QP at the other end.
ibv_qp_type Counterpart(ibv_qp_type type) {
  return type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type;
}

}  // namespace

int ConnectionManager::Connect(Id& id, const Request& request) {
  if (id.state != State::kBound || id.device == nullptr) return EINVAL;
  id.remote = request.cm.remote;
  id.path = request.attr.ah_attr;
  id.offer = request.cm.offer;
  Send(id, State::kRequestSent);
  return 0;
}

int ConnectionManager::Confirm(Id& id) {
  if (id.state != State::kReplyReceived) return EINVAL;
  Enter(id, State::kEstablished);
  DeliverReady(id);
  return 0;
}

int ConnectionManager::Accept(Id& id, const CmOffer& offer) {
  if (id.state != State::kRequestReceived) return EINVAL;
  id.hidden = false;
  id.offer = offer;
  if (!id.IsDatagram()) {
    Send(id, State::kReplySent);
    return 0;
  }
  Enter(id, State::kFinished);
  if (Id* caller = ReachPeer(id); caller != nullptr && caller->state == State::kRequestSent) {
    Enter(*caller, State::kFinished);
    Raise(*caller, RDMA_CM_EVENT_ESTABLISHED, 0, offer);
  }
  return 0;
}

int ConnectionManager::Reject(Id& id, int reason, CmOffer offer) {
  const State first = id.IsDatagram() ? State::kRequestReceived : State::kRequestSent;
  if (id.state < first || id.state > State::kReplyReceived) return EINVAL;
  Enter(id, State::kFinished);
  if (Id* peer = ReachPeer(id)) DeliverReject(*peer, reason, offer);
  return 0;
}

int ConnectionManager::Notify(Id& id) {
  if (id.state != State::kReplySent) return id.state == State::kEstablished ? EISCONN : EINVAL;
  Enter(id, State::kEstablished);
  Raise(id, RDMA_CM_EVENT_ESTABLISHED);
  return 0;
}

// The end that did not begin answers only here, so until then the other has no event.
int ConnectionManager::Disconnect(Id& id) {
  if (id.state < State::kRequestSent) return EINVAL;
  if (id.state == State::kEstablished) {
    Send(id, State::kDisconnectSent);
  } else if (id.state == State::kDisconnectReceived) {
    Enter(id, State::kTimeWait);
    Id* peer = ReachPeer(id);
    if (peer != nullptr && peer->state == State::kDisconnectSent) Disconnected(*peer, 0);
  }
  return 0;
}

// The last message of an id that is being destroyed, which is sent only once.
void ConnectionManager::TakeLeave(Id& id) {
  if (id.state < State::kEstablished) {
    Reject(id, id.state == State::kRequestSent ? kRejectTimeout : kRejectByProgram);
  } else if (id.state != State::kEstablished || id.qp_type != IBV_QPT_XRC_RECV) {
    // A receive QP may outlive the process that has accepted for it.
    Disconnect(id);
  }
  Enter(id, State::kFinished);
}

void ConnectionManager::Send(Id& id, State state) {
  Enter(id, state);
  id.retries = kCmRetries;
  Transmit(id);
}

void ConnectionManager::Transmit(Id& id) {
  SetTimer(id, id.IsDatagram() ? kLookupTimeout : kAnswerTimeout);
  const DeviceRecord* device = Route(fabric_, *id.device, id.path);
  if (device == nullptr) return;
  if (id.state == State::kRequestSent) {
    DeliverRequest(id, *device);
  } else if (id.state == State::kReplySent) {
    DeliverReply(id);
  } else {
    DeliverDisconnect(id);
  }
}

int ConnectionManager::RunTimers() {
  while (!timers_.empty()) {
    const auto [due, handle] = *timers_.begin();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
    if (left.count() > 0) return static_cast<int>(left.count());
    Expire(*Find(handle));
  }
  return -1;
}

void ConnectionManager::Expire(Id& id) {
  if (id.state == State::kTimeWait) {
    Enter(id, State::kFinished);
    Raise(id, RDMA_CM_EVENT_TIMEWAIT_EXIT);
  } else if (id.retries-- > 0) {
    Transmit(id);
  } else if (id.state == State::kDisconnectSent) {
    Disconnected(id, -ETIMEDOUT);
  } else {
    Enter(id, State::kFinished);
    Raise(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  }
}

void ConnectionManager::DeliverRequest(Id& caller, const DeviceRecord& device) {
  if (const Id* earlier = Find(caller.peer);
      earlier != nullptr && earlier->state < State::kTimeWait) {
    if (earlier->state == State::kRequestReceived && !caller.IsDatagram()) {
      SetTimer(caller, kPatientTimeout);
    }
    return;
  }
  const RemoteQp remote_qp = {&device, caller.device, caller.offer.qpn};
  if (!caller.IsDatagram() && IsStale(remote_qp)) return DeliverReject(caller, kRejectStale);
  Id* listener = FindListener(device, caller);
  if (listener == nullptr) return DeliverReject(caller, kRejectNoListener);
  if (listener->qp_type != Counterpart(caller.qp_type)) {
    return DeliverReject(caller, kRejectByProgram);
  }
  if (listener->unread.size() >= listener->backlog) {
    // A connection's request is dropped, so that a retry can find room.
    if (caller.IsDatagram()) DeliverReject(caller, kRejectByProgram);
    return;
  }

  Id& callee = Insert({.handle = fabric_.NextCmId(),
                       .channel = listener->channel,
                       .state = State::kRequestReceived,
                       .space = listener->space,
                       .qp_type = listener->qp_type,
                       .local = caller.remote,
                       .device = &device,
                       .hidden = true,
                       .listener = listener->handle,
                       .remote = caller.local,
                       .path = PathTo(fabric_, *caller.device),
                       .peer = caller.handle});
  if (!caller.IsDatagram()) remote_qps_[*(callee.remote_qp = remote_qp)] = callee.handle;
  caller.peer = callee.handle;
  listener->unread.insert(callee.handle);
  listener->channel->events.Push({.handle = listener->handle,
                                  .child = callee.handle,
                                  .type = RDMA_CM_EVENT_CONNECT_REQUEST,
                                  .rail = device.rail,
                                  .peer_node = caller.device->node,
                                  .local = callee.local,
                                  .remote = callee.remote,
                                  .offer = caller.offer});
}

void ConnectionManager::DeliverReply(Id& callee) {
  Id* caller = Find(callee.peer);
  if (caller == nullptr) return;
  if (caller->state == State::kEstablished) return DeliverReady(*caller);
  if (caller->state != State::kRequestSent) return;
  const RemoteQp remote_qp = {caller->device, callee.device, callee.offer.qpn};
  if (IsStale(remote_qp)) return DeliverReject(callee, kRejectStale);
  Enter(*caller, State::kReplyReceived);
  remote_qps_[*(caller->remote_qp = remote_qp)] = caller->handle;
  Raise(*caller, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, callee.offer);
}

void ConnectionManager::DeliverReady(const Id& caller) {
  if (Id* callee = ReachPeer(caller)) Notify(*callee);
}

void ConnectionManager::DeliverReject(Id& to, int reason, CmOffer offer) {
  if (to.state > State::kDisconnectSent) return;
  Enter(to, State::kFinished);
  offer.private_length = to.IsDatagram() ? kLookupReplyRoom : kRejectRoom;
  if (to.IsDatagram()) {
    Raise(to, RDMA_CM_EVENT_UNREACHABLE,
          reason == kRejectNoListener ? kLookupUnsupported : kLookupRejected, offer);
  } else {
    Raise(to, RDMA_CM_EVENT_REJECTED, reason, offer);
  }
}

void ConnectionManager::DeliverDisconnect(Id& from) {
  Id* to = Find(from.peer);
  // The kernel answers for an id that is gone.
  if (to == nullptr || to->state >= State::kTimeWait) return Disconnected(from, 0);
  if (to->state == State::kDisconnectReceived) return;
  Enter(*to, State::kDisconnectReceived);
  Raise(*to, RDMA_CM_EVENT_DISCONNECTED);
}

void ConnectionManager::Disconnected(Id& id, int status) {
  Enter(id, State::kTimeWait);
  Raise(id, RDMA_CM_EVENT_DISCONNECTED, status);
}

// A QP has one connection. If it is offered for another, Linux ends the first and refuses the
// second.
bool ConnectionManager::IsStale(const RemoteQp& qp) {
  const auto found = remote_qps_.find(qp);
  if (found == remote_qps_.end()) return false;
  Id& old = *Find(found->second);
  if (old.state == State::kEstablished) Send(old, State::kDisconnectSent);
  return true;
}

// Null if the peer is gone, or if a message to it would be lost.
ConnectionManager::Id* ConnectionManager::ReachPeer(const Id& id) {
  Id* peer = Find(id.peer);
  const bool mutual = peer != nullptr && peer->peer == id.handle;
  return mutual && Route(fabric_, *id.device, id.path) != nullptr ? peer : nullptr;
}

void ConnectionManager::Enter(Id& id, State state) {
  id.state = state;
  timers_.erase({id.due, id.handle});
  if (state == State::kTimeWait) SetTimer(id, TimeOf(kAckTimeout));
  if (state >= State::kTimeWait && id.remote_qp) {
    remote_qps_.erase(*id.remote_qp);
    id.remote_qp.reset();
  }
}

void ConnectionManager::SetTimer(Id& id, Clock::duration time) {
  timers_.erase({id.due, id.handle});
  id.due = Clock::now() + time;
  timers_.emplace(id.due, id.handle);
}

}  // namespace softhca
