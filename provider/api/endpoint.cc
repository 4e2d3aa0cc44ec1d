#include "provider/api/endpoint.h"

#include <rdma/fi_cm.h>

#include "provider/api/calls.h"
#include "provider/api/info.h"
#include "provider/api/node_and_service.h"
#include "provider/api/provider.h"

namespace xrcm::ofi {
namespace {

// MPICH injects for MPI_Isend, and retries until it may. So this many can wait for a stopped rank
// before their sender stops too.
constexpr size_t kWaitingInjects = 65536;

// The default flags that FI_TRANSMIT or FI_RECV in `flags` selects. Null unless it has just one.
uint64_t* DefaultFlags(Handle& handle, uint64_t flags) {
  const uint64_t direction = flags & (FI_TRANSMIT | FI_RECV);
  if (direction == FI_TRANSMIT) return &handle.send_flags;
  return direction == FI_RECV ? &handle.receive_flags : nullptr;
}

int SetDefaultFlags(Handle& handle, uint64_t flags) {
  uint64_t* const defaults = DefaultFlags(handle, flags);
  if (defaults == nullptr) return -FI_EINVAL;
  const uint64_t allowed = (flags & FI_RECV) != 0 ? kReceiveOpFlags : kSendOpFlags;
  if ((flags & ~(allowed | FI_TRANSMIT | FI_RECV)) != 0) return -FI_EBADFLAGS;
  *defaults = flags & allowed;
  return 0;
}

}  // namespace

struct Endpoint::Alias : Handle {
  explicit Alias(const Handle& original) : Handle(original), use(endpoint) {}

  const Use<Endpoint> use;
};

int Endpoint::Open(fid_domain* domain, fi_info* info, fid_ep** out, void* context) {
  auto* const parent = static_cast<Domain*>(domain);
  if (parent->inherited()) return -ECHILD;
  if (info == nullptr || !CanSatisfy(parent->api_version(), *info)) return -FI_EINVAL;
  if ((info->caps & FI_RMA_EVENT) != 0) {
    const std::lock_guard lock(*parent);
    if (!parent->regions().StartCounting()) {
      FI_WARN(&provider, FI_LOG_EP_CTRL, "ask for FI_RMA_EVENT before registering memory\n");
      return -FI_EINVAL;
    }
  }
  return Guarded([&] {
    std::unique_ptr<Endpoint> endpoint(new Endpoint(parent, *info, context));
    const int result =
        info->src_addr != nullptr ? SetName(&endpoint->fid, info->src_addr, info->src_addrlen) : 0;
    if (result == 0) *out = endpoint.release();
    return result;
  });
}

Endpoint::Endpoint(Domain* domain, const fi_info& info, void* context)
    : Handle(),
      domain_(domain),
      caps_(GrantedCaps(info.caps)),
      backlog_limit_(std::max(info.tx_attr != nullptr ? info.tx_attr->size : 0, kWaitingInjects)),
      orders_rma_((OrdersWantedBy(info) & kCostlyOrders) != 0) {
  static fi_ops object_operations = {.size = sizeof(fi_ops),
                                     .close = Close,
                                     .bind = Bind,
                                     .control = Control,
                                     .ops_open = NotOffered};
  static fi_ops_ep operations = {.size = sizeof(fi_ops_ep),
                                 .cancel = Cancel,
                                 .getopt = GetOption,
                                 .setopt = SetOption,
                                 .tx_ctx = NotOffered,
                                 .rx_ctx = NotOffered,
                                 .rx_size_left = NotOffered,
                                 .tx_size_left = NotOffered};
  static fi_ops_cm name_operations = {.size = sizeof(fi_ops_cm),
                                      .setname = SetName,
                                      .getname = GetName,
                                      .getpeer = NotOffered,
                                      .connect = NotOffered,
                                      .listen = NotOffered,
                                      .accept = NotOffered,
                                      .reject = NotOffered,
                                      .shutdown = NotOffered,
                                      .join = NotOffered};
  fid = {FI_CLASS_EP, context, &object_operations};
  ops = &operations;
  cm = &name_operations;
  SetTransferCalls(*this);
  endpoint = this;
  if (info.tx_attr != nullptr) send_flags = info.tx_attr->op_flags;
  if (info.rx_attr != nullptr) receive_flags = info.rx_attr->op_flags;
}

int Endpoint::Close(struct fid* handle) {
  Endpoint& self = Of(handle);
  if (handle != &self.fid) {
    delete static_cast<Alias*>(ObjectOf<Handle>(handle));
    return 0;
  }
  if (self.in_use()) return -FI_EBUSY;
  if (self.domain_->inherited()) return -ECHILD;
  {
    const std::lock_guard lock(*self.domain_);
    self.domain_->Remove(self.engine_.get());
    // The domain no longer tells it of a region that closes, which would then stay writable.
    if (self.engine_) self.engine_->rma_server().StopPinning();
    self.sent_.closing = self.received_.closing = true;
  }
  delete &self;
  return 0;
}

int Endpoint::BindQueue(CompletionQueue* queue, uint64_t flags) {
  const uint64_t directions = flags & ~FI_SELECTIVE_COMPLETION;
  if (directions == 0 || (directions & ~(FI_SEND | FI_RECV)) != 0) return -FI_EBADFLAGS;
  if (queue->domain() != domain_.get()) return -FI_EDOMAIN;
  const bool send = (flags & FI_SEND) != 0, receive = (flags & FI_RECV) != 0;
  if ((send && sent_.queue) || (receive && received_.queue)) return -FI_EINVAL;
  for (Reporter* const reporter : {send ? &sent_ : nullptr, receive ? &received_ : nullptr}) {
    if (reporter == nullptr) continue;
    reporter->queue.Set(queue);
    reporter->selective = flags != directions;
  }
  return 0;
}

int Endpoint::BindCounter(Counter* counter, uint64_t flags) {
  const std::pair<uint64_t, Use<Counter>&> slots[] = {
      {FI_SEND, sent_.counter},        {FI_RECV, received_.counter},
      {FI_READ, initiated_.reads},     {FI_WRITE, initiated_.writes},
      {FI_REMOTE_READ, served_.reads}, {FI_REMOTE_WRITE, served_.writes}};
  // MPICH binds a counter for reads and writes even when it makes none.
  uint64_t allowed = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
  if ((caps_ & FI_RMA_EVENT) != 0) allowed |= FI_REMOTE_READ | FI_REMOTE_WRITE;
  if ((flags & ~allowed) != 0) return -FI_EBADFLAGS;
  if (counter->domain() != domain_.get()) return -FI_EDOMAIN;
  for (const auto& [flag, slot] : slots) {
    if ((flags & flag) != 0 && slot) return -FI_EINVAL;
  }
  for (const auto& [flag, slot] : slots) {
    if ((flags & flag) != 0) slot.Set(counter);
  }
  return 0;
}

int Endpoint::Bind(struct fid* handle, struct fid* other, uint64_t flags) {
  Endpoint& self = Of(handle);
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  if (self.engine_) return -FI_EOPBADSTATE;
  if (other == nullptr) return -FI_EINVAL;
  if (Is<AddressVector>(*other)) {
    auto* const addresses = ObjectOf<AddressVector>(other);
    if (addresses->domain() != self.domain_.get()) return -FI_EDOMAIN;
    if (self.addresses_) return -FI_EINVAL;
    self.addresses_.Set(addresses);
    return 0;
  }
  if (Is<CompletionQueue>(*other)) {
    return self.BindQueue(ObjectOf<CompletionQueue>(other), flags);
  }
  if (Is<Counter>(*other)) return self.BindCounter(ObjectOf<Counter>(other), flags);
  if (!Is<EventQueue>(*other) || self.events_) return -FI_EINVAL;
  self.events_.Set(ObjectOf<EventQueue>(other));
  return 0;
}

int Endpoint::Enable() {
  if (domain_->inherited()) return -ECHILD;
  if (engine_) return 0;
  if (!addresses_) return -FI_ENOAV;
  if (((caps_ & (FI_SEND | FI_READ | FI_WRITE)) != 0 && !sent_.queue) ||
      ((caps_ & FI_RECV) != 0 && !received_.queue)) {
    return -FI_ENOCQ;
  }
  if ((caps_ & FI_SOURCE) != 0) received_.sources = addresses_.get();
  received_.reports_unknown_sources = (caps_ & FI_SOURCE_ERR) != 0;
  sent_.endpoint_context = received_.endpoint_context = fid.context;
  // This waits for the daemon, so it must not hold the lock that other endpoints' traffic needs.
  std::unique_ptr<Engine> engine;
  const Engine::Setup setup = {.domain = *domain_,
                               .sent = sent_,
                               .received = received_,
                               .initiated = initiated_,
                               .served = served_,
                               .backlog_limit = backlog_limit_,
                               .caps = caps_,
                               .orders_rma = orders_rma_,
                               .service = name_.rank,
                               .endpoint = fid,
                               .events = events_.get()};
  if (const Failure failure = Engine::Open(setup, engine)) {
    FI_WARN(&provider, FI_LOG_EP_CTRL, "%s\n", failure.message.c_str());
    TellUser({failure.code, "cannot enable an endpoint: " + failure.message});
    return -failure.code;
  }
  const std::lock_guard lock(*domain_);
  domain_->Add(engine.get());
  engine_ = std::move(engine);
  return 0;
}

int Endpoint::Control(struct fid* handle, int command, void* argument) {
  Handle& self = *ObjectOf<Handle>(handle);
  if (command == FI_ENABLE) return Guarded([&] { return self.endpoint->Enable(); });
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG && command != FI_ALIAS) {
    return -FI_ENOSYS;
  }
  if (argument == nullptr) return -FI_EINVAL;
  if (command == FI_ALIAS) {
    return Guarded([&] {
      const auto& request = *static_cast<const struct fi_alias*>(argument);
      auto alias = std::make_unique<Alias>(self);
      const int result = SetDefaultFlags(*alias, request.flags);
      if (result == 0) *request.fid = &alias.release()->fid;
      return result;
    });
  }
  auto& flags = *static_cast<uint64_t*>(argument);
  if (command == FI_SETOPSFLAG) return SetDefaultFlags(self, flags);
  const uint64_t* const defaults = DefaultFlags(self, flags);
  if (defaults == nullptr) return -FI_EINVAL;
  flags = *defaults;
  return 0;
}

int Endpoint::SetName(struct fid* handle, void* name, size_t size) {
  Endpoint& self = Of(handle);
  if (self.engine_) return -FI_EOPBADSTATE;
  if (name == nullptr || size != sizeof(Address)) return -FI_EINVAL;
  return Guarded([&] {
    const auto wanted = Address::At(name);
    Address own;
    Failure failure = ProbeRail(own);
    if (!failure) failure = CheckSource(wanted, own);
    if (!failure) self.name_ = wanted.PublicName();
    return -failure.code;
  });
}

int Endpoint::GetName(struct fid* handle, void* buffer, size_t* size) {
  const Endpoint& self = Of(handle);
  if (!self.engine_ && !self.name_.has_service()) return -FI_EOPBADSTATE;
  const bool fits = *size >= sizeof(Address);
  (self.engine_ ? self.engine_->address().PublicName() : self.name_).CopyTo(buffer, size);
  return fits ? 0 : -FI_ETOOSMALL;
}

int Endpoint::GetOption(struct fid* handle, int level, int name, void* value, size_t* size) {
  if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  if (std::exchange(*size, sizeof(size_t)) < sizeof(size_t)) return -FI_ETOOSMALL;
  *static_cast<size_t*>(value) = Of(handle).min_multi_receive_room_;
  return 0;
}

int Endpoint::SetOption(struct fid* handle, int level, int name, const void* value, size_t size) {
  if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  if (size != sizeof(size_t)) return -FI_EINVAL;
  Of(handle).min_multi_receive_room_ = *static_cast<const size_t*>(value);
  return 0;
}

ssize_t Endpoint::Cancel(struct fid* handle, void* context) {
  const Endpoint& self = Of(handle);
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  if (!self.engine_) return -FI_EOPBADSTATE;
  return context != nullptr ? self.engine_->Cancel(context) : -FI_EINVAL;
}

template <auto kStart, typename AnyOperation>
ssize_t Endpoint::Transmit(AnyOperation& operation) {
  if (operation.has(kSilent)) {
    operation.context = fid.context;
  } else if (!sent_.selective) {
    operation.flags |= FI_COMPLETION;
  }
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  const Address* const peer = addresses_->Find(operation.peer);
  return peer != nullptr ? (*engine_.*kStart)(*peer, operation) : -FI_EINVAL;
}

ssize_t Endpoint::Send(Operation& operation) {
  if (operation.segments.size() > kMaxSegments) return -FI_EINVAL;
  if (!engine_) return -FI_EOPBADSTATE;
  if (!sent_.queue) return -FI_EOPNOTSUPP;
  return Transmit<&Engine::Send>(operation);
}

ssize_t Endpoint::Access(RmaOperation& operation) {
  if (!engine_) return -FI_EOPBADSTATE;
  if ((operation.flags & (FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE) & ~caps_) != 0) {
    return -FI_EOPNOTSUPP;
  }
  return Transmit<&Engine::Access>(operation);
}

ssize_t Endpoint::Receive(Operation& operation) {
  if (operation.segments.size() > kMaxSegments) return -FI_EINVAL;
  if (!engine_) return -FI_EOPBADSTATE;
  if (!received_.queue) return -FI_EOPNOTSUPP;
  if (!received_.selective) operation.flags |= FI_COMPLETION;
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  const Address* source = nullptr;
  // The receive of a claimed message ignores its address.
  if (operation.peer != FI_ADDR_UNSPEC && (caps_ & FI_DIRECTED_RECV) != 0 &&
      (operation.flags & (FI_CLAIM | FI_PEEK)) != FI_CLAIM) {
    source = addresses_->Find(operation.peer);
    if (source == nullptr) return -FI_EINVAL;
  }
  return engine_->Receive(source, operation, min_multi_receive_room_);
}

}  // namespace xrcm::ofi
