// The ConnectionManager's channels, ids and ports.

#include "sim/softhca/broker/connection_manager.h"

#include <cerrno>
#include <vector>

namespace softhca {
namespace {

// Linux's defaults for ip_local_port_range, ip_unprivileged_port_start and rdma_ucm's max_backlog.
constexpr uint16_t kFirstEphemeralPort = 32768;
constexpr uint16_t kEphemeralPorts = 61000 - kFirstEphemeralPort;
constexpr uint16_t kFirstUnprivilegedPort = 1024;
constexpr int64_t kMaxBacklog = 1024;

// The entries of a set of pairs that start with `key`.
template <typename Set, typename Key>
auto EntriesOf(const Set& set, const Key& key) {
  return std::pair(set.lower_bound({key, 0}), set.upper_bound({key, UINT32_MAX}));
}

}  // namespace

int ConnectionManager::Handle(uint64_t key, const ucred& peer, Call& call) {
  const Request& request = call.request;
  if (request.op == Op::kCmOpenChannel) {
    if (request.node < 0 || request.node >= fabric_.node_count) return ENODEV;
    const auto [entry, fresh] = channels_.try_emplace(key, backlog_epoll_, request.node);
    if (!fresh) return EINVAL;
    call.to_send = entry->second.events.Open();
    call.reply.channel = key;
    return call.to_send ? 0 : EMFILE;
  }
  const auto found = channels_.find(key);
  if (found == channels_.end() || request.cm.rail < kNoRail || request.cm.rail >= fabric_.rails) {
    return EINVAL;
  }
  Channel& channel = found->second;
  const uint32_t handle = request.cm.handle;
  // An id is known here from its bind until its device goes, and has events outside that time too.
  switch (request.op) {
    case Op::kCmBind:
      return Bind(channel, peer, call);
    case Op::kCmResolved:
      Resolved(channel, request.cm);
      return 0;
    case Op::kCmMigrate:
      return Migrate(channel, call);
    case Op::kCmDestroyId:
      if (channel.ids.contains(handle)) Destroy(handle);
      channel.events.Withdraw(handle, call.received);
      return 0;
    default:
      return channel.ids.contains(handle) ? HandleId(*Find(handle), request) : EINVAL;
  }
}

int ConnectionManager::HandleId(Id& id, const Request& request) {
  switch (request.op) {
    case Op::kCmListen:
      return Listen(id, request.value);
    case Op::kCmRequestRead:
      MarkRead(id);
      return 0;
    case Op::kCmConnect:
      return Connect(id, request);
    case Op::kCmAccept:
      return Accept(id, request.cm.offer);
    case Op::kCmConfirm:
      return Confirm(id);
    case Op::kCmReject:
      return Reject(id, request.cm.status, request.cm.offer);
    case Op::kCmNotify:
      return Notify(id);
    case Op::kCmDisconnect:
      return Disconnect(id);
    default:
      return EINVAL;
  }
}

void ConnectionManager::Close(uint64_t key) {
  const auto found = channels_.find(key);
  if (found == channels_.end()) return;
  const std::set<uint32_t>& ids = found->second.ids;
  while (!ids.empty()) Destroy(*ids.begin());
  channels_.erase(found);
}

void ConnectionManager::RemoveDevice(const DeviceRecord& device) {
  std::vector<uint32_t> handles;
  for (auto& [handle, id] : ids_) {
    if (id.device != &device) continue;
    Raise(id, RDMA_CM_EVENT_DEVICE_REMOVAL);
    id.hidden = true;  // Its peer may be on the same device.
    handles.push_back(handle);
  }
  for (const uint32_t handle : handles) Destroy(handle);
}

int ConnectionManager::Bind(Channel& channel, const ucred& peer, Call& call) {
  const CmMessage& wish = call.request.cm;
  if (ids_.contains(wish.handle)) return EINVAL;
  const DeviceRecord* devices = fabric_.nodes[channel.node].devices;
  Id id = {.handle = wish.handle,
           .channel = &channel,
           .state = State::kBound,
           .space = wish.space,
           .qp_type = wish.qp_type,
           .local = wish.local,
           .device = wish.rail != kNoRail ? &devices[wish.rail] : nullptr,
           .reuses_address = wish.reuses_address,
           .one_family = wish.one_family};
  if (id.local.port() == 0) {
    const std::optional<uint16_t> port = FreePort(channel.node, id.space);
    if (!port) return EADDRNOTAVAIL;
    id.local.SetPort(*port);
  } else if (id.local.port() < kFirstUnprivilegedPort && peer.uid != 0) {
    return EACCES;
  } else if (const int error = CheckPort(id, id.reuses_address)) {
    return error;
  }
  call.reply.number = id.local.port();
  ports_.emplace(id.port(), id.handle);
  Insert(std::move(id));
  return 0;
}

std::optional<uint16_t> ConnectionManager::FreePort(int node, rdma_port_space space) {
  for (int attempt = 0; attempt < kEphemeralPorts; ++attempt) {
    const uint16_t port = kFirstEphemeralPort + ports_tried_++ % kEphemeralPorts;
    const auto [first, last] = EntriesOf(ports_, Port(node, space, port));
    if (first == last) return port;
  }
  return std::nullopt;
}

int ConnectionManager::CheckPort(const Id& id, bool reuses_address) {
  for (auto [entry, last] = EntriesOf(ports_, id.port()); entry != last; ++entry) {
    const Id& other = *Find(entry->second);
    if (&other == &id || (reuses_address && other.reuses_address)) continue;
    if (id.one_family && other.one_family && id.local.family() != other.local.family()) continue;
    // Not the EADDRINUSE that a socket would give.
    if (id.local.IsAny() || other.local.IsAny()) return EADDRNOTAVAIL;
    if (id.local.HasIpOf(other.local)) return EADDRINUSE;
  }
  return 0;
}

int ConnectionManager::Listen(Id& id, int64_t backlog) {
  if (id.state != State::kBound) return EINVAL;
  if (id.reuses_address) {
    if (const int error = CheckPort(id, /*reuses_address=*/false)) return error;
    id.reuses_address = false;
  }
  id.backlog = backlog > 0 && backlog < kMaxBacklog ? backlog : kMaxBacklog;
  id.state = State::kListening;
  return 0;
}

ConnectionManager::Id* ConnectionManager::FindListener(const DeviceRecord& device,
                                                       const Id& caller) {
  const CmAddress& wanted = caller.remote;
  for (auto [entry, last] = EntriesOf(ports_, Port(device.node, caller.space, wanted.port()));
       entry != last; ++entry) {
    Id& id = *Find(entry->second);
    const bool matches = id.local.IsAny() ? !id.one_family || id.local.family() == wanted.family()
                                          : id.local.HasIpOf(wanted) && id.device == &device;
    if (id.state == State::kListening && matches) return &id;
  }
  return nullptr;
}

void ConnectionManager::Resolved(Channel& channel, const CmMessage& event) {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED && event.rail != kNoRail &&
      channel.ids.contains(event.handle)) {
    Id& id = *Find(event.handle);
    const uint16_t port = id.local.port();
    id.local = event.local;
    id.local.SetPort(port);
    id.device = &fabric_.nodes[channel.node].devices[event.rail];
  }
  channel.events.Push(event);
}

int ConnectionManager::Migrate(Channel& from, Call& call) {
  const auto target = channels_.find(call.request.value);
  if (target == channels_.end() || target->second.node != from.node) return EINVAL;
  Channel& to = target->second;
  const uint32_t handle = call.request.cm.handle;
  if (from.ids.contains(handle)) {
    Id& id = *Find(handle);
    Move(id, to);
    for (const uint32_t child : id.unread) Move(*Find(child), to);
  }
  for (const CmMessage& event : from.events.Withdraw(handle, call.received)) to.events.Push(event);
  return 0;
}

void ConnectionManager::Move(Id& id, Channel& to) {
  id.channel->ids.erase(id.handle);
  id.channel = &to;
  to.ids.insert(id.handle);
}

void ConnectionManager::MarkRead(Id& id) {
  if (Id* listener = Find(std::exchange(id.listener, 0))) listener->unread.erase(id.handle);
}

ConnectionManager::Id& ConnectionManager::Insert(Id id) {
  const uint32_t handle = id.handle;
  id.channel->ids.insert(handle);
  return ids_.emplace(handle, std::move(id)).first->second;
}

void ConnectionManager::Destroy(uint32_t handle) {
  Id* id = Find(handle);
  if (id == nullptr) return;
  id->hidden = true;
  while (!id->unread.empty()) Destroy(*id->unread.begin());
  TakeLeave(*id);
  MarkRead(*id);
  ports_.erase({id->port(), handle});
  id->channel->ids.erase(handle);
  ids_.erase(handle);
}

ConnectionManager::Id* ConnectionManager::Find(uint32_t handle) {
  const auto found = ids_.find(handle);
  return found != ids_.end() ? &found->second : nullptr;
}

void ConnectionManager::Raise(const Id& id, rdma_cm_event_type type, int status,
                              const CmOffer& offer) {
  if (id.hidden) return;
  id.channel->events.Push({.handle = id.handle, .type = type, .status = status, .offer = offer});
}

}  // namespace softhca
