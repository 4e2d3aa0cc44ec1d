// librdmacm's channels, the life of an id, and its events. An event brings all that the next step
// needs, because asking the broker would cost far more than the system call that it stands for.

#include <sys/socket.h>

#include <memory>

#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

struct CmEvent : rdma_cm_event {
  CmId* counted;  // Its destruction waits for this event. For a request, that is the listener.
  CmMessage message;
};

CmChannel* OpenChannel(Node* node) {
  if (node == nullptr) return nullptr;
  auto channel = std::make_unique<CmChannel>();
  channel->commands = Connect(node->socket_path);
  if (!channel->commands) return NullWith(errno == EMFILE ? EMFILE : ENODEV);
  const Reply reply = Exchange(channel->commands.get(),
                               {.op = Op::kCmOpenChannel, .node = node->record->devices[0].node},
                               -1, &channel->events);
  if (reply.error != 0) return NullWith(reply.error);
  channel->fd = channel->events.get();
  channel->node = node;
  channel->key = reply.channel;
  return channel.release();
}

// The caller holds the channel's mutex.
CmId* AddId(CmChannel& channel, uint32_t handle, void* context, rdma_port_space space,
            ibv_qp_type type) {
  auto* id = new CmId();
  id->channel = &channel;
  id->context = context;
  id->ps = space;
  id->qp_type = type;
  id->node = channel.node;
  id->handle = handle;
  // Any number will do that differs between the ends, and from one connection to the next.
  constexpr uint32_t kScatter = 0x9e3779b1;
  id->receive_psn = handle * kScatter >> 8;
  return channel.ids[handle] = id;
}

void AwaitAcknowledgements(CmId& id) {
  if (id.event != nullptr) rdma_ack_cm_event(std::exchange(id.event, nullptr));
  std::unique_lock lock(id.mutex);
  id.acknowledged.wait(lock, [&id] { return id.unacknowledged == 0; });
}

// Null with errno on failure.
CmEvent* ReadCmEvent(CmChannel& channel) {
  while (true) {
    // This waits, or not, as the program has set the descriptor.
    char first;
    ++channel.readers;
    const ssize_t got = recv(channel.fd, &first, sizeof(first), MSG_PEEK);
    --channel.readers;
    if (got <= 0) return NullWith(got < 0 ? errno : EIO);

    const std::lock_guard lock(channel.mutex);
    CmMessage message;
    if (recv(channel.fd, &message, sizeof(message), MSG_DONTWAIT) != sizeof(message)) continue;
    const auto found = channel.ids.find(message.handle);
    if (found == channel.ids.end()) continue;
    CmId& id = *found->second;
    auto* event =
        new CmEvent{{.id = &id, .event = message.type, .status = message.status}, &id, message};
    if (message.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      event->listen_id = &id;
      event->id = AddId(channel, message.child, id.context, id.ps, id.qp_type);
      const Request read = {.op = Op::kCmRequestRead, .cm = {.handle = message.child}};
      SendMessage(channel.commands.get(), &read, sizeof(read), -1);
    }
    const std::lock_guard count_lock(id.mutex);
    ++id.unacknowledged;
    return event;
  }
}

// An event shows the depths as its reader should set them, so they change places.
void ShowOffer(CmEvent& event) {
  const CmId& id = CmId::Of(event.id);
  const CmOffer& offer = event.message.offer;
  const void* data = offer.private_length != 0 ? offer.private_data : nullptr;
  if (!id.IsDatagram()) {
    event.param.conn = {data,
                        offer.private_length,
                        offer.initiator_depth,
                        offer.responder_resources,
                        offer.flow_control,
                        offer.retry_count,
                        offer.rnr_retry_count,
                        offer.srq,
                        offer.qpn};
  } else if (event.event == RDMA_CM_EVENT_ESTABLISHED) {
    event.param.ud = {data, offer.private_length, AddressVector(id), offer.qpn, RDMA_UDP_QKEY};
  } else {
    event.param.ud = {data, offer.private_length};
  }
}

// Does what librdmacm does on the way. False if the program is not to see the event.
bool Digest(CmEvent& event) {
  CmId& id = CmId::Of(event.id);
  ShowOffer(event);
  switch (event.event) {
    case RDMA_CM_EVENT_CONNECT_REQUEST:
      id.stage = CmId::kPaired;
      if (AdoptRoute(id, event.message) != 0 ||
          (event.counted->synchronous && rdma_migrate_id(&id, nullptr) != 0)) {
        rdma_destroy_id(&id);
        return false;
      }
      Pair(id, event.message.offer);
      id.retry_count = event.message.offer.retry_count;
      return true;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      Pair(id, event.message.offer);
      if (id.qp == nullptr) return true;
      event.status = MinusOneIf(Confirm(id));
      id.failed_to_connect = event.status != 0;
      event.event = id.failed_to_connect ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
      return true;
    case RDMA_CM_EVENT_REJECTED:
      FailQp(id);
      [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED:
      id.stage = CmId::kEnded;
      return !id.failed_to_connect;
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      id.stage = CmId::kEnded;
      return true;
    default:
      return true;
  }
}

}  // namespace

Reply CmId::Command(Request request) {
  request.cm.handle = handle;
  const int socket = line().commands.get();
  const std::lock_guard lock(line().mutex);
  if (HasReply(request.op)) return Exchange(socket, request);
  return {.error = SendMessage(socket, &request, sizeof(request), -1) != 0 ? EIO : 0};
}

int CmId::Complete() {
  if (!synchronous) return 0;
  if (event != nullptr) rdma_ack_cm_event(std::exchange(event, nullptr));
  if (rdma_get_cm_event(channel, &event) != 0) return errno;
  return event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : std::abs(event->status);
}

CmId* CreateId(rdma_event_channel* given, void* context, rdma_port_space space, ibv_qp_type type) {
  if (space != RDMA_PS_TCP && space != RDMA_PS_UDP && space != RDMA_PS_IPOIB &&
      space != RDMA_PS_IB) {
    return NullWith(EINVAL);
  }
  auto* channel = given != nullptr ? static_cast<CmChannel*>(given) : OpenChannel(NodeWithDevice());
  if (channel == nullptr) return nullptr;
  const std::lock_guard lock(channel->mutex);
  CmId* id = AddId(*channel, channel->node->arena.fabric().NextCmId(), context, space, type);
  id->synchronous = given == nullptr;
  return id;
}

extern "C" {

rdma_event_channel* rdma_create_event_channel() { return OpenChannel(NodeWithDevice()); }

// In Linux a thread that is waiting keeps the file open, and goes on waiting. rping counts on that.
void rdma_destroy_event_channel(rdma_event_channel* verbs) {
  auto* channel = static_cast<CmChannel*>(verbs);
  if (channel->readers == 0) delete channel;
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space space) {
  const bool datagrams = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
  CmId* made = CreateId(channel, context, space, datagrams ? IBV_QPT_UD : IBV_QPT_RC);
  if (made == nullptr) return -1;
  *id = made;
  return 0;
}

int rdma_destroy_id(rdma_cm_id* verbs) {
  CmId& id = CmId::Of(verbs);
  CmChannel& channel = id.line();
  {
    const std::lock_guard lock(channel.mutex);
    channel.ids.erase(id.handle);
    if (id.stage != CmId::kIdle) {
      Exchange(channel.commands.get(), {.op = Op::kCmDestroyId, .cm = {.handle = id.handle}},
               channel.fd);
    }
  }
  AwaitAcknowledgements(id);
  DetachDevice(id);
  if (id.synchronous) delete &channel;
  delete &id;
  return 0;
}

int rdma_migrate_id(rdma_cm_id* verbs, rdma_event_channel* given) {
  CmId& id = CmId::Of(verbs);
  if (id.synchronous && given == nullptr) return MinusOneIf(EINVAL);
  CmChannel& from = id.line();
  CmChannel* to = given != nullptr ? static_cast<CmChannel*>(given) : OpenChannel(id.node);
  if (to == nullptr) return -1;
  std::unique_ptr<CmChannel> unused(given == nullptr ? to : nullptr);
  if (to != &from) {
    const std::scoped_lock locks(from.mutex, to->mutex);
    const Request request = {
        .op = Op::kCmMigrate, .value = static_cast<int64_t>(to->key), .cm = {.handle = id.handle}};
    if (const int error = Exchange(from.commands.get(), request, from.fd).error) {
      return MinusOneIf(error);
    }
    to->ids.insert(from.ids.extract(id.handle));
    id.channel = given != nullptr ? given : unused.release();
    if (std::exchange(id.synchronous, given == nullptr)) unused.reset(&from);
  }
  AwaitAcknowledgements(id);
  return 0;
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** out) {
  if (out == nullptr) return MinusOneIf(EINVAL);
  while (CmEvent* event = ReadCmEvent(*static_cast<CmChannel*>(channel))) {
    if (Digest(*event)) {
      *out = event;
      return 0;
    }
    rdma_ack_cm_event(event);
  }
  return -1;
}

int rdma_ack_cm_event(rdma_cm_event* verbs) {
  if (verbs == nullptr) return MinusOneIf(EINVAL);
  const std::unique_ptr<CmEvent> event(static_cast<CmEvent*>(verbs));
  CmId& id = *event->counted;
  const std::lock_guard lock(id.mutex);
  --id.unacknowledged;
  id.acknowledged.notify_all();
  return 0;
}

}  // extern "C"
}  // namespace softhca
