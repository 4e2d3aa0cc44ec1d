#include "sim/softhca/lib/context.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <thread>

#include "sim/softhca/lib/locked_memory.h"

namespace softhca {
namespace {

void SleepUntil(Clock::time_point time) {
  if (time == Clock::time_point{}) return;
  // The default slack of 50 us would be a third of a modelled modify.
  const int slack = prctl(PR_GET_TIMERSLACK);
  prctl(PR_SET_TIMERSLACK, 1L);
  std::this_thread::sleep_until(time);
  prctl(PR_SET_TIMERSLACK, static_cast<long>(slack));
}

}  // namespace

Context* Context::Open(Device& device) {
  Fd socket = Connect(device.node->socket_path);
  if (!socket) return NullWith(errno == EMFILE ? EMFILE : ENODEV);
  // The broker copies through this where process_vm_writev cannot.
  const Fd memory(open("/proc/self/mem", O_RDWR | O_CLOEXEC));
  Fd events;
  const Reply reply =
      Exchange(socket.get(),
               {.op = Op::kOpenDevice, .node = device.record->node, .rail = device.record->rail},
               memory.get(), &events);
  if (reply.error != 0) return NullWith(reply.error);
  return new Context(device, std::move(socket), std::move(events), reply.page);
}

Context::Context(Device& device, Fd socket, Fd events, Page page)
    : verbs_context{},
      node_(*device.node),
      arena_(node_.arena),
      device_(*device.record),
      page_(page),
      serial_(record().serial),
      socket_(std::move(socket)),
      events_(std::move(events)),
      remote_memory_(*this),
      retrier_(record().life) {
  ReportLimitOf(arena_);
  sz = sizeof(verbs_context);
  context.device = &device;
  context.cmd_fd = socket_.get();
  context.async_fd = events_.get();
  context.num_comp_vectors = 1;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  InstallDeviceOps(*this);
  InstallDomainOps(*this);
  InstallCqOps(*this);
  InstallSrqOps(*this);
  InstallQpOps(*this);
}

void Context::Close(Context* context) {
  if (getpid() != context->opener_) {
    // The fork left the retrier's thread behind, and any lock may be held.
    context->socket_ = {};
    context->events_ = {};
    return;
  }
  const Node& node = context->node_;
  const uint32_t serial = context->serial_;
  context->retrier_.Stop();
  // They go first, while the context's record and keys are still its own.
  for (const auto& [key, object] : context->objects_) object->pinned.LeaveToContext();
  context->objects_.clear();
  context->socket_ = {};
  // As with close(2), the objects are gone on return unless the descriptor has a copy.
  const Reply reply = node.Ask({.op = Op::kAwaitClose, .number = serial});
  delete context;
  SleepUntil(reply.done_at);
}

int Context::CheckUsable() const {
  if (getpid() != opener_) return EACCES;
  return record().destroyed ? EIO : 0;
}

Reply Context::Command(const Request& request, int fd, Fd* received) {
  if (const int error = CheckUsable()) return {.error = error};
  std::unique_lock lock(socket_mutex_);
  const Reply reply = Exchange(socket_.get(), request, fd, received);
  lock.unlock();
  SleepUntil(reply.done_at);
  return reply;
}

void Context::Insert(std::unique_ptr<Object> object, uint32_t handle, std::array<Object*, 4> uses) {
  const std::lock_guard lock(mutex_);
  object->key_ = handle != 0 ? handle : ++last_local_key_;
  object->uses_ = uses;
  for (Object* used : uses) {
    if (used != nullptr) ++used->users_;
  }
  const uint64_t key = object->key_;
  objects_.emplace(key, std::move(object));
}

int Context::CheckUnused(const Object& object) {
  if (const int error = CheckUsable()) return error;
  const std::lock_guard lock(mutex_);
  return object.users_ != 0 ? EBUSY : 0;
}

// The memory of such an object stays until the context is closed, since others may still use it.
bool Context::HasLostObjects() const { return CheckUsable() == EIO; }

void Context::Erase(Object& object) {
  std::unique_lock lock(mutex_);
  const auto entry = objects_.extract(object.key_);
  acknowledged_.wait(lock, [&object] { return object.unacknowledged_ == 0; });
  for (Object* used : object.uses_) {
    if (used != nullptr) --used->users_;
  }
}

int Context::ReadEvent(int fd, uint32_t* type, Object** object) {
  while (true) {
    Event event;
    const ssize_t got = read(fd, &event, sizeof(event));
    if (got != sizeof(event)) return got < 0 ? errno : EIO;
    *type = event.type;
    *object = nullptr;
    if (event.handle == 0) return 0;
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(event.handle);
    if (found == objects_.end()) continue;
    *object = found->second.get();
    ++found->second->unacknowledged_;
    return 0;
  }
}

void Context::Acknowledge(Object& object, uint32_t count) {
  const std::lock_guard lock(mutex_);
  object.unacknowledged_ -= std::min(count, object.unacknowledged_);
  acknowledged_.notify_all();
}

uint32_t Context::TakeMrIndex() {
  const std::lock_guard lock(mutex_);
  if (free_mr_indices_.empty()) {
    const Reply reply = Command({Op::kTakeMrBlock});
    if (reply.error != 0) return 0;
    for (uint32_t i = kMrsPerBlock; i-- > 0;) free_mr_indices_.push_back(reply.number + i);
  }
  const uint32_t index = free_mr_indices_.back();
  free_mr_indices_.pop_back();
  return index;
}

void Context::GiveMrIndex(uint32_t index) {
  const std::lock_guard lock(mutex_);
  free_mr_indices_.push_back(index);
}

}  // namespace softhca
