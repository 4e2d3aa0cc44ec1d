#include "sim/softhca/broker/kernel.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <span>

namespace softhca {
namespace {

// Whether no thread of the process can be inside a system call.
bool IsStopped(pid_t pid) {
  const std::string path = "/proc/" + std::to_string(pid) + "/task";
  const std::unique_ptr<DIR, int (*)(DIR*)> tasks(opendir(path.c_str()), closedir);
  if (!tasks) return true;
  while (const dirent* task = readdir(tasks.get())) {
    if (task->d_name[0] == '.') continue;
    const Fd file(open((path + "/" + task->d_name + "/stat").c_str(), O_RDONLY | O_CLOEXEC));
    char text[128] = {};
    if (read(file.get(), text, sizeof(text) - 1) <= 0) continue;
    // The state follows the command's name, which is in parentheses.
    const char* name_end = std::strrchr(text, ')');
    if (name_end != nullptr && std::strchr("TtZX", name_end[2]) == nullptr) return false;
  }
  return true;
}

}  // namespace

Kernel::~Kernel() = default;

void Kernel::Handle(uint64_t key, const ucred& peer, Context*& context, Call& call) {
  const Op op = call.request.op;
  call.request.name[sizeof(call.request.name) - 1] = '\0';
  int& error = call.reply.error;
  if (call.request.version != kWireVersion) {
    error = EPROTO;
  } else if (op < Op::kCounts) {
    error = HandleFabric(peer, context, call);
  } else if (op < Op::kTakeMrBlock) {
    error = HandleControl(call);
  } else if (op >= Op::kCmOpenChannel) {
    error = connection_manager_.Handle(key, peer, call);
  } else if (context == nullptr || context->record->destroyed) {
    error = EIO;
  } else {
    error = op < Op::kSync ? HandleVerb(*context, call) : HandleReport(*context, call);
  }
}

int Kernel::HandleFabric(const ucred& peer, Context*& context, Call& call) {
  switch (call.request.op) {
    case Op::kMapArena:
      call.to_send = Fd(dup(pages_.fd()));
      return call.to_send ? 0 : EMFILE;
    case Op::kFindAddress: {
      const auto found = node_by_address_.find(call.request.name);
      if (found == node_by_address_.end()) return ENODEV;
      call.reply.number = found->second;
      return 0;
    }
    case Op::kAwaitClose:
      if (auto entry = closing_.extract(call.request.number)) call.reply.done_at = entry.mapped();
      return 0;
    default:
      return OpenDevice(peer, context, call);
  }
}

int Kernel::HandleVerb(Context& context, Call& call) {
  const uint32_t handle = call.request.handle;
  switch (call.request.op) {
    case Op::kTakeMrBlock: {
      const std::optional<uint32_t> block = context.device->mr_blocks.Take();
      if (!block) return ENOMEM;
      context.mr_blocks.push_back(*block);
      call.reply.number = *block * kMrsPerBlock;
      return 0;
    }
    case Op::kCreateChannel: {
      call.reply.handle = context.NextHandle();
      const auto channel = context.channels.try_emplace(call.reply.handle, backlog_epoll_).first;
      call.to_send = channel->second.Open();
      if (!call.to_send) context.channels.erase(channel);
      return call.to_send ? 0 : EMFILE;
    }
    case Op::kDestroyChannel:
      return context.channels.erase(handle) != 0 ? 0 : EINVAL;
    case Op::kOpenXrcd:
      return OpenXrcd(context, call);
    case Op::kCloseXrcd:
      return CloseXrcd(context, handle);
    case Op::kCreateCq:
      return CreateCq(context, call);
    case Op::kDestroyCq:
      if (const auto cq = context.cqs.find(handle); cq != context.cqs.end()) {
        const auto channel = context.channels.find(cqs_.at(cq->second).channel);
        (channel != context.channels.end() ? channel->second : context.events)
            .Withdraw(handle, call.received);
      }
      return DestroyCq(context, handle);
    case Op::kCreateSrq:
      return CreateSrq(context, call);
    case Op::kDestroySrq:
      context.events.Withdraw(handle, call.received);
      return DestroySrq(context, handle);
    case Op::kCreateQp:
      return CreateQp(context, call);
    case Op::kOpenQp:
      return OpenQp(context, call);
    case Op::kModifyQp:
      return ModifyQp(context, call);
    case Op::kDestroyQp:
      context.events.Withdraw(handle, call.received);
      return DestroyQp(context, handle, &call.reply);
    default:
      return EINVAL;
  }
}

// A report may be about an object that has just been destroyed, and then changes nothing.
int Kernel::HandleReport(Context& context, Call& call) {
  const Request& request = call.request;
  switch (request.op) {
    case Op::kSync:
      return 0;
    case Op::kFailQp:
      if (Device* device = FindDevice(request.node, request.rail)) {
        if (request.status != IBV_WC_SUCCESS) {
          device->sysfs.CountFailedRequest(request.status, request.attr);
        }
        FailQp(*device, request.number, request.serial, request.value);
      }
      return 0;
    case Op::kEstablish:
      if (Device* device = FindDevice(request.node, request.rail)) {
        Establish(*device, request.number, request.serial);
      }
      return 0;
    case Op::kHoldReceive:
    case Op::kResumeReceive: {
      Device* device = FindDevice(request.node, request.rail);
      if (device == nullptr) return ENODEV;
      return request.op == Op::kHoldReceive ? HoldReceive(*device, request)
                                            : ResumeReceive(context, *device, call);
    }
    case Op::kNotifyCq:
      NotifyCq(request.page, request.value, request.number != 0);
      return 0;
    case Op::kOverrunCq:
      OverrunCq(request.page);
      return 0;
    case Op::kSrqLimit:
      if (const auto found = queues_.find(request.page); found != queues_.end()) {
        const SharedQueue queue(arena_.At<QueueHeader>(request.page));
        if (queue.BelowLimit() && queue.header().limit.exchange(0) != 0) {
          found->second.owner->events.Push({IBV_EVENT_SRQ_LIMIT_REACHED, found->second.handle});
        }
      }
      return 0;
    case Op::kCopy:
      return Copy(context, request);
    case Op::kIsStopped: {
      const auto found = contexts_.find(request.page);
      call.reply.number = found == contexts_.end() || !found->second->record->running ||
                          IsStopped(found->second->peer.pid);
      return 0;
    }
    default:
      return EINVAL;
  }
}

int Kernel::Copy(const Context& sender, const Request& request) {
  const auto queue = queues_.find(request.sink.queue);
  if (queue == queues_.end()) return ENOKEY;
  const Context& owner = *queue->second.owner;
  if (!owner.record->running) return ESRCH;
  if (!owner.memory || !sender.memory) return EPERM;
  const auto& [remote, local, access, read] = request.copy;
  const char* theirs = arena_.Translate(*owner.device->record, remote.lkey, request.pd, remote.addr,
                                        remote.length, access);
  if (theirs == nullptr || remote.length > kLongestBrokeredCopy) return ENOKEY;

  std::pair from(sender.memory.get(), static_cast<off_t>(local));
  std::pair to(owner.memory.get(), reinterpret_cast<off_t>(theirs));
  if (read) std::swap(from, to);
  copy_buffer_.resize(kLongestBrokeredCopy);
  ssize_t moved = pread(from.first, copy_buffer_.data(), remote.length, from.second);
  if (moved == remote.length) moved = pwrite(to.first, copy_buffer_.data(), moved, to.second);
  // The memory of a process that has ended reads as empty.
  return moved == remote.length ? 0 : moved == 0 ? ESRCH : EFAULT;
}

int Kernel::OpenDevice(const ucred& peer, Context*& context, Call& call) {
  Device* device = FindDevice(call.request.node, call.request.rail);
  if (context != nullptr) return EINVAL;
  if (device == nullptr) return ENODEV;
  if (!device->record->present) return ENOENT;  // Its file in /dev has gone.
  device->sysfs.Create();
  DeviceRecord& tables = *device->record;
  if (tables.srqs == 0) tables.srqs = pages_.Allocate(kMaxSrqs * sizeof(Page));
  if (tables.mrs == 0) tables.mrs = pages_.Allocate(kMaxMrs * sizeof(MrRecord));
  if (tables.srqs == 0 || tables.mrs == 0) return ENOMEM;
  if (tables.qps == 0) tables.qps = pages_.Allocate(kMaxQps * sizeof(QpRecord));
  if (tables.qps == 0) return ENOMEM;

  auto opened = std::make_unique<Context>(backlog_epoll_);
  call.to_send = opened->events.Open();
  if (!call.to_send) return EMFILE;
  opened->page = pages_.Allocate(sizeof(ContextRecord));
  if (opened->page == 0) return ENOMEM;
  opened->device = device;
  opened->peer = peer;
  opened->memory = std::move(call.received);
  opened->record = arena_.At<ContextRecord>(opened->page);
  InitRobustLock(&opened->record->life);
  opened->record->serial = NextSerial();
  opened->record->pid = peer.pid;
  opened->record->running = true;

  context = opened.get();
  call.reply.page = context->page;
  device->contexts.insert(context);
  contexts_.emplace(context->page, std::move(opened));
  return 0;
}

void Kernel::ProcessEnded(Context& context) {
  if (!context.record->running.exchange(false)) return;
  context.memory = {};
  for (const auto& [handle, qpn] : context.qps) {
    RecoverClaims(context, std::exchange(arena_.Qp(*context.device->record, qpn)->delivering, {}));
  }
  if (context.cqs.empty()) return;  // It cannot have been sending.
  for (const auto& [page, other] : contexts_) {
    for (Transfer& transfer : std::span(other->record->transfers, other->record->transfers_used)) {
      if (transfer.ticket >> 32 == context.page) transfer.ticket = 0;
    }
  }
}

void Kernel::Close(Context& context) {
  ProcessEnded(context);
  Device& device = *context.device;
  const size_t qps_before = device.qps.size();
  DestroyObjects(context);
  const Clock::time_point now = Clock::now();
  const Clock::duration time = device.destroy_time * (qps_before - device.qps.size());
  std::erase_if(closing_, [now](const auto& entry) { return entry.second <= now; });
  if (time.count() != 0) closing_[context.record->serial] = now + time;

  for (const uint32_t block : context.mr_blocks) {
    MrRecord* records = arena_.Mr(*device.record, block * kMrsPerBlock << 8);
    for (uint32_t i = 0; i < kMrsPerBlock; ++i) records[i].key = 0;
    device.mr_blocks.Give(block);
  }
  device.contexts.erase(&context);
  const Page page = context.page;
  contexts_.erase(page);
  pages_.Free(page);
}

void Kernel::DestroyObjects(Context& context) {
  while (!context.qps.empty()) DestroyQp(context, context.qps.begin()->first, nullptr);
  while (!context.srqs.empty()) DestroySrq(context, context.srqs.begin()->first);
  while (!context.cqs.empty()) DestroyCq(context, context.cqs.begin()->first);
  while (!context.xrcds.empty()) CloseXrcd(context, context.xrcds.begin()->first);
}

int Kernel::OpenXrcd(Context& context, Call& call) {
  Device& device = *context.device;
  uint32_t id = 0;
  Inode inode;
  if (call.received) {
    struct stat status;
    if (fstat(call.received.get(), &status) != 0) return errno;
    inode = {status.st_dev, status.st_ino};
    const auto found = device.domain_by_inode.find(inode);
    if (found != device.domain_by_inode.end()) id = found->second;
    // Not the ENOENT and EEXIST that open(2) would give.
    if (id == 0 && (call.request.value & O_CREAT) == 0) return EAGAIN;
    if (id != 0 && (call.request.value & O_EXCL) != 0) return EINVAL;
  }
  if (id == 0) {
    id = NextSerial();
    if (call.received) device.domain_by_inode[inode] = id;
    device.domains[id] = {.file = std::move(call.received), .inode = inode};
  }
  ++device.domains[id].handles;
  call.reply.handle = context.NextHandle();
  context.xrcds[call.reply.handle] = id;
  return 0;
}

int Kernel::CloseXrcd(Context& context, uint32_t handle) {
  const auto entry = context.xrcds.extract(handle);
  if (!entry) return EINVAL;
  Device& device = *context.device;
  Domain& domain = device.domains.at(entry.mapped());
  if (--domain.handles != 0) return 0;
  if (domain.file) device.domain_by_inode.erase(domain.inode);
  device.domains.erase(entry.mapped());
  return 0;
}

int Kernel::CreateCq(Context& context, Call& call) {
  const uint64_t order = call.request.value;
  if (order > std::bit_width(kMaxCqes)) return EINVAL;
  const Page page = pages_.Allocate(CompletionRing::Bytes(order));
  if (page == 0) return ENOMEM;
  CompletionRing& ring = *arena_.At<CompletionRing>(page);
  ring.order = order;
  ring.room = (1U << order) - 1;
  call.reply.page = page;
  call.reply.handle = context.NextHandle();
  context.cqs[call.reply.handle] = page;
  cqs_[page] = {&context, call.reply.handle, call.request.handle};
  return 0;
}

int Kernel::DestroyCq(Context& context, uint32_t handle) {
  const auto entry = context.cqs.extract(handle);
  if (!entry) return EINVAL;
  cqs_.erase(entry.mapped());
  pages_.Free(entry.mapped());
  return 0;
}

int Kernel::CreateSrq(Context& context, Call& call) {
  const Request& request = call.request;
  const auto xrcd = context.xrcds.find(request.handle);
  if (request.handle != 0 && xrcd == context.xrcds.end()) return EINVAL;
  Device& device = *context.device;
  const std::optional<uint32_t> srqn = device.srqns.Take();
  if (!srqn) return ENOMEM;
  const uint32_t handle = context.NextHandle();
  const Page page = CreateQueue(context, request, {&context, handle, *srqn});
  if (page == 0) {
    device.srqns.Give(*srqn);
    return ENOMEM;
  }
  if (request.handle != 0) {
    QueueHeader& header = *arena_.At<QueueHeader>(page);
    header.xrcd = xrcd->second;
    header.sink = {page, request.sink.cq, request.sink.id};
    arena_.Srq(*device.record, *srqn)->store(page);
  }
  context.srqs[handle] = page;
  call.reply.handle = handle;
  call.reply.number = *srqn;
  call.reply.page = page;
  return 0;
}

int Kernel::DestroySrq(Context& context, uint32_t handle) {
  const auto entry = context.srqs.extract(handle);
  if (!entry) return EINVAL;
  const uint32_t srqn = queues_.at(entry.mapped()).srqn;
  arena_.Srq(*context.device->record, srqn)->store(0);
  context.device->srqns.Give(srqn);
  DestroyQueue(entry.mapped());
  return 0;
}

Page Kernel::CreateQueue(Context& context, const Request& request, Queue queue) {
  const Page page = pages_.Allocate(request.shape.Bytes());
  if (page == 0) return 0;
  QueueHeader& header = *arena_.At<QueueHeader>(page);
  header.shape = request.shape;
  header.owner = context.page;
  header.pd = request.pd;
  header.alive = true;
  queues_[page] = queue;
  return page;
}

void Kernel::DestroyQueue(Page page) {
  arena_.At<QueueHeader>(page)->alive = false;
  queues_.erase(page);
  pages_.Free(page);
}

// The broker disarms, not the sender, so that no sender can die holding the only wake-up.
void Kernel::NotifyCq(Page page, uint64_t position, bool solicited) {
  const auto found = cqs_.find(page);
  if (found == cqs_.end()) return;
  CompletionRing& ring = *arena_.At<CompletionRing>(page);
  if (!ring.WantsEvent(position, solicited)) return;
  ring.armed = CompletionRing::kUnarmed;
  const Cq& cq = found->second;
  const auto channel = cq.owner->channels.find(cq.channel);
  if (channel != cq.owner->channels.end()) channel->second.Push({.handle = cq.handle});
}

void Kernel::OverrunCq(Page page) {
  const auto found = cqs_.find(page);
  if (found == cqs_.end() || arena_.At<CompletionRing>(page)->failed.exchange(true)) return;
  Context& owner = *found->second.owner;
  owner.events.Push({IBV_EVENT_CQ_ERR, found->second.handle});
  Device& device = *owner.device;
  for (const auto& [handle, qpn] : owner.qps) {
    const QpRecord& record = *arena_.Qp(*device.record, qpn);
    if (device.qps.at(qpn).send_cq == page || record.sink.cq == page) {
      FailQp(device, qpn, record.status.load().serial, IBV_EVENT_QP_FATAL);
    }
  }
}

void Kernel::Complete(const Sink& sink, const SharedQueue::Claimed& taken) {
  if (!cqs_.contains(sink.cq)) return;
  if (const auto position = arena_.At<CompletionRing>(sink.cq)->Publish(sink.id, taken)) {
    NotifyCq(sink.cq, *position, /*solicited=*/true);
  } else {
    OverrunCq(sink.cq);
  }
}

// A sender that died in mid-request may hold a receive, or have filled it and not said so. The
// queue's owner posts an abandoned receive again, and ignores a word that comes twice.
void Kernel::RecoverClaims(const Context& context, const Sink& sink) {
  if (!queues_.contains(sink.queue) || !cqs_.contains(sink.cq)) return;
  const SharedQueue queue(arena_.At<QueueHeader>(sink.queue));
  // The owner uses the lowest slots first, and reading the others would allocate them.
  const uint64_t used = std::min<uint64_t>(queue.shape().slots, queue.header().posted);
  std::optional<SharedQueue::Claimed> last_filled;
  for (uint32_t index = 0; index < used; ++index) {
    const SharedQueue::Claimed taken = {index, queue.slot(index).claim.load()};
    if (taken.claim.context != context.record->serial) continue;
    if (taken.claim.state == Claim::kClaimed) {
      queue.Finish(taken, Claim::kAbandoned);
      Complete(sink, taken);
    } else if (taken.claim.state == Claim::kFilled &&
               (!last_filled || taken.claim.After(last_filled->claim))) {
      last_filled = taken;
    }
  }
  if (last_filled) Complete(sink, *last_filled);
}

Kernel::Device* Kernel::FindDevice(int node, int rail) {
  if (node < 0 || node >= fabric_.node_count || rail < 0 || rail >= fabric_.rails) return nullptr;
  return &devices_[node * fabric_.rails + rail];
}

Clock::time_point Kernel::Occupy(Device& device, Clock::duration time) {
  if (time.count() == 0 && device.destroy_time.count() == 0) return {};
  return device.busy_until = std::max(device.busy_until, Clock::now()) + time;
}

}  // namespace softhca
