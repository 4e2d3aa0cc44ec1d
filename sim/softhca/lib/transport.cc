#include "sim/softhca/lib/transport.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "sim/softhca/common/address.h"

namespace softhca {
namespace {

bool Receives(QpStatus status) {
  return status.state == IBV_QPS_RTR || status.state == IBV_QPS_RTS;
}

// Whether this caller is the one to suffer a fault that Control has set.
bool TakeFault(std::atomic<bool>& fault) {
  return fault.load(std::memory_order_relaxed) && fault.exchange(false);
}

void Gather(const Message& message, char* to) {
  for (const iovec& part : message.data) {
    std::memcpy(to, part.iov_base, part.iov_len);
    to += part.iov_len;
  }
}

void FlipBit(char* payload, uint32_t length) { payload[length / 2] ^= 0x10; }

// For an RDMA read or write.
ibv_sge RemoteRange(const Message& message) {
  return {message.wr.wr.rdma.remote_addr, message.length, message.wr.wr.rdma.rkey};
}
uint32_t RemoteAccess(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
}

}  // namespace

void Transport::Restart(uint32_t psn) {
  psn_ = psn & kMask24;
  acks_lost_ = tail_lost_ = receive_is_held_ = false;
  epoch_.reset();
}

uint32_t Transport::Packets(const Message& message) const {
  return message.length == 0 ? 1 : ((message.length - 1) >> (7 + own_.attr.path_mtu)) + 1;
}

ibv_wc_status Transport::Deliver(const Message& message) {
  target_is_dying_ = false;
  if (!Reach() || message.length > longest_carried_) return kNoAnswer;
  NodeRecord& node = arena_.NodeOf(*device_);
  const uint32_t packets = Packets(message);
  if (packets > 1 && IsSend(message.wr.opcode)) {
    if (!tail_lost_ && TakeFault(node.lose_tail)) {
      tail_lost_ = receive_is_held_ || DeliverHead(message, /*part=*/128);
      if (!tail_lost_) node.lose_tail = true;  // It took no receive, so the fault waits on.
    }
    if (tail_lost_) return kNoAnswer;
  }
  const ibv_wc_status answer = Respond(message, packets);
  if (answer != IBV_WC_SUCCESS) return answer;
  psn_ = (psn_ + packets) & kMask24;
  if (!acks_lost_ && device_->node != context_.device().node) acks_lost_ = TakeFault(node.lose_ack);
  return answer;
}

bool Transport::DeliverHead(const Message& message, uint8_t part) {
  const ibv_wr_opcode opcode = message.wr.opcode;
  const uint32_t packets = Packets(message);
  Target target;
  if (packets == 1 || !Reach() || psn_ != status_.expected_psn || !Enabled(opcode) ||
      message.length > std::min(longest_carried_, longest_agreed_) ||
      !FindTarget(message.wr.qp_type.xrc.remote_srqn, target)) {
    return false;
  }
  const uint32_t head = (1 + (packets - 1) * part / 256) * MtuBytes(own_.attr.path_mtu);
  if (!IsSend(opcode)) {
    const ibv_sge remote = RemoteRange(message);
    const uint32_t access = RemoteAccess(opcode);
    return arena_.Translate(*device_, remote.lkey, target.pd, remote.addr, remote.length, access) &&
           MoveBytes(target, message.data, head, &remote, access) == Copied::kDone;
  }

  own_.delivering = target.sink;
  const std::optional<SharedQueue::Claimed> taken = target.queue.Take(context_.serial());
  if (!taken) return false;
  if (head <= target.queue.slot(taken->index).usable) {
    MoveBytes(target.ForReceives(), message.data, head, target.queue.sges(taken->index),
              IBV_ACCESS_LOCAL_WRITE);
  }
  Request hold = AboutPeer(Op::kHoldReceive);
  hold.sink = target.sink;
  hold.receive = *taken;
  receive_is_held_ = context_.Command(hold).error == 0;
  if (!receive_is_held_) Abandon(target, *taken);
  own_.delivering.queue = 0;
  return receive_is_held_;
}

bool Transport::Routed() {
  FabricRecord& fabric = arena_.fabric();
  const uint32_t epoch = fabric.epoch.load(std::memory_order_acquire);
  if (epoch_ != epoch || peer_ == nullptr) {
    epoch_ = epoch;
    peer_serial_ = 0;
    device_ = Route(fabric, context_.device(), own_.attr.ah_attr);
    peer_ = device_ != nullptr ? arena_.Qp(*device_, own_.attr.dest_qp_num) : nullptr;
  }
  return peer_ != nullptr;
}

bool Transport::Reach() {
  if (!Routed()) return false;
  status_ = peer_->status.load(std::memory_order_acquire);
  return Receives(status_) && (status_.serial == peer_serial_ || Inspect());
}

bool Transport::Inspect() {
  const ibv_qp_type wanted = own_.type == IBV_QPT_RC ? IBV_QPT_RC : IBV_QPT_XRC_RECV;
  if (peer_->type != wanted ||
      !Accepts(arena_.fabric(), context_.device(), own_.attr, peer_->attr)) {
    return false;
  }
  const ibv_mtu ours = own_.attr.path_mtu, theirs = peer_->attr.path_mtu;
  const ibv_mtu link = std::min(context_.node().mtu, arena_.NodeOf(*device_).mtu);
  longest_carried_ = ours > link ? MtuBytes(link) : kMaxMessage;
  longest_agreed_ = ours != theirs ? MtuBytes(std::min(ours, theirs)) : kMaxMessage;
  answers_us_ = peer_->attr.dest_qp_num == qpn_;
  peer_serial_ = status_.serial;
  if (status_.state == IBV_QPS_RTR) context_.Tell(AboutPeer(Op::kEstablish));
  return true;
}

ibv_wc_status Transport::Respond(const Message& message, uint32_t packets) {
  const ibv_wr_opcode opcode = message.wr.opcode;
  const uint32_t lead = (psn_ - status_.expected_psn) & kMask24;
  const bool duplicate = lead > kMask24 / 2;
  if (lead != 0 && !duplicate) return kNoAnswer;
  if (duplicate && !Fetches(opcode)) return IBV_WC_SUCCESS;
  next_expected_ = (status_.expected_psn + (duplicate ? 0 : packets)) & kMask24;

  Target target;
  bool found = FindTarget(message.wr.qp_type.xrc.remote_srqn, target);
  if (found && arena_.At<ContextRecord>(target.owner)->Ended()) {
    // Whoever has seen the owner end may rely on its objects being gone.
    context_.Command({Op::kSync});
    found = FindTarget(message.wr.qp_type.xrc.remote_srqn, target);
  }
  if (!found) return Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR);
  if (!Enabled(opcode) || message.length > longest_agreed_) {
    return Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
  }
  // A duplicate read is done again. A duplicate atomic has no saved result to be answered with.
  if (IsAtomic(opcode)) {
    if (!duplicate) return Atomic(target, message);
    return arena_.At<ContextRecord>(target.owner)->Ended() ? AnswerTo(target, Copied::kGone)
                                                           : kNoAnswer;
  }

  const ibv_wc_status answer = IsSend(opcode) ? Send(target, message) : Rdma(target, message);
  if (answer == IBV_WC_SUCCESS) {
    auto& counters = device_->delivered;
    counters[context_.serial() % std::size(counters)].bytes.fetch_add(message.length,
                                                                      std::memory_order_relaxed);
  }
  return answer;
}

Clock::time_point Transport::TakeBandwidth(uint32_t length, bool fetches, Clock::time_point now) {
  const std::chrono::nanoseconds time(uint64_t{length} * 1000 / arena_.fabric().bandwidth);
  const auto take = [&](std::atomic<int64_t>& until) {
    int64_t before = until, after = 0;
    do {
      after = std::max(before, now.time_since_epoch().count()) + Clock::duration(time).count();
    } while (!until.compare_exchange_weak(before, after));
    return Clock::time_point(Clock::duration(after));
  };
  DeviceRecord& from = fetches ? *device_ : context_.device();
  DeviceRecord& to = fetches ? context_.device() : *device_;
  return std::max(take(from.sending_until), take(to.receiving_until));
}

bool Transport::FindTarget(uint32_t srqn, Target& target) const {
  const bool xrc = own_.type != IBV_QPT_RC;
  const std::atomic<Page>* entry = xrc ? arena_.Srq(*device_, srqn) : nullptr;
  const Page page = !xrc ? peer_->sink.queue : entry != nullptr ? entry->load() : 0;
  if (page == 0) return false;
  QueueHeader& header = *arena_.At<QueueHeader>(page);
  // XRC checks keys against the PD of the SRQ, since its receive QP has none.
  target = {.device = device_,
            .queue = SharedQueue(&header),
            .sink = xrc ? header.sink : peer_->sink,
            .owner = header.owner,
            .pd = xrc ? header.pd : peer_->pd,
            .queue_pd = header.pd};
  const bool in_domain = header.xrcd == peer_->xrcd;
  std::atomic_thread_fence(std::memory_order_acquire);
  return in_domain && header.alive;
}

bool Transport::Enabled(ibv_wr_opcode opcode) const {
  if (IsSend(opcode)) return true;
  const unsigned access = peer_->attr.qp_access_flags;
  if (!Fetches(opcode)) return (access & IBV_ACCESS_REMOTE_WRITE) != 0;
  // mlx5 silently turns both off when there is no read depth.
  return peer_->attr.max_dest_rd_atomic != 0 &&
         (access & (IsAtomic(opcode) ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ)) != 0;
}

ibv_wc_status Transport::Send(const Target& target, const Message& message) {
  ibv_wc_status answer;
  const std::optional<SharedQueue::Claimed> taken = AcceptWithReceive(target, &answer);
  if (!taken) return answer;
  const Slot& slot = target.queue.slot(taken->index);
  uint8_t flags = message.wr.opcode == IBV_WR_SEND_WITH_IMM ? Slot::kImmediate : 0;
  ibv_wc_status status = IBV_WC_SUCCESS;
  if (message.length > slot.usable) {
    status = message.length > slot.capacity ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR;
  } else if (char* payload = target.queue.Payload(taken->index, message.length)) {
    flags |= Slot::kPayloadInRing;
    Gather(message, payload);
    if (message.length != 0 && TakeFault(arena_.NodeOf(*device_).corrupt)) {
      FlipBit(payload, message.length);
    }
  } else {
    const Copied copied = Move(target.ForReceives(), message, target.queue.sges(taken->index),
                               IBV_ACCESS_LOCAL_WRITE);
    if (copied == Copied::kRefused || copied == Copied::kFailed) status = IBV_WC_LOC_PROT_ERR;
  }
  return CompleteReceive(target, *taken, message, status, flags);
}

ibv_wc_status Transport::Rdma(const Target& target, const Message& message) {
  const bool read = message.wr.opcode == IBV_WR_RDMA_READ;
  const uint32_t access = RemoteAccess(message.wr.opcode);
  const ibv_sge remote = RemoteRange(message);
  if (remote.length != 0 && arena_.Translate(*device_, remote.lkey, target.pd, remote.addr,
                                             remote.length, access) == nullptr) {
    return Refuse(IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
  }
  ibv_wc_status answer = kNoAnswer;
  std::optional<SharedQueue::Claimed> taken;
  if (message.wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    taken = AcceptWithReceive(target, &answer);
    if (!taken) return answer;
  } else if (!Accept()) {
    return kNoAnswer;
  }

  const Copied copied = Move(target, message, &remote, access);
  // An adapter would write to the pinned pages of a dead process until its objects are destroyed.
  if (copied == Copied::kDone || (copied == Copied::kGone && !read)) {
    return taken ? CompleteReceive(target, *taken, message, IBV_WC_SUCCESS,
                                   Slot::kWrite | Slot::kImmediate)
                 : IBV_WC_SUCCESS;
  }
  if (taken) Abandon(target, *taken);
  return AnswerTo(target, copied);
}

ibv_wc_status Transport::Atomic(const Target& target, const Message& message) {
  const auto& atomic = message.wr.wr.atomic;
  const ibv_sge remote = {atomic.remote_addr, sizeof(uint64_t), atomic.rkey};
  if (remote.addr % sizeof(uint64_t) != 0) {
    return Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
  }
  if (!Accept()) return kNoAnswer;
  const auto copy = [&](uint64_t& value, bool read) {
    return context_.remote_memory().Copy(target, remote, IBV_ACCESS_REMOTE_ATOMIC,
                                         reinterpret_cast<char*>(&value), read);
  };

  if (pthread_mutex_lock(&device_->atomics) == EOWNERDEAD) {
    pthread_mutex_consistent(&device_->atomics);
  }
  uint64_t old = 0;
  Copied copied = copy(old, /*read=*/true);
  uint64_t next = old + atomic.compare_add;
  if (message.wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
    next = old == atomic.compare_add ? atomic.swap : old;
  }
  if (copied == Copied::kDone && next != old) copied = copy(next, /*read=*/false);
  pthread_mutex_unlock(&device_->atomics);

  if (copied != Copied::kDone) return AnswerTo(target, copied);
  std::memcpy(message.data[0].iov_base, &old, sizeof(old));
  return IBV_WC_SUCCESS;
}

bool Transport::Accept() {
  return peer_->status.compare_exchange_strong(status_,
                                               {status_.serial, status_.state, next_expected_});
}

std::optional<SharedQueue::Claimed> Transport::TakeReceive(const Target& target,
                                                           ibv_wc_status* answer) {
  const std::optional<SharedQueue::Claimed> taken = target.queue.Take(context_.serial());
  if (!taken) {
    *answer = target.queue.header().alive ? kReceiverNotReady
                                          : Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR);
  }
  return taken;
}

std::optional<SharedQueue::Claimed> Transport::ResumeReceive(const Target& target,
                                                             ibv_wc_status* answer) {
  receive_is_held_ = false;
  Request resume = AboutPeer(Op::kResumeReceive);
  resume.sink = target.sink;
  const Reply reply = context_.Command(resume);
  if (reply.error == 0) return reply.receive;
  *answer =
      reply.error == ESTALE ? Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR) : kNoAnswer;
  return std::nullopt;
}

void Transport::Abandon(const Target& target, const SharedQueue::Claimed& taken) {
  if (target.queue.Finish(taken, Claim::kAbandoned)) Publish(target, taken, false);
}

std::optional<SharedQueue::Claimed> Transport::AcceptWithReceive(const Target& target,
                                                                 ibv_wc_status* answer) {
  arena_.At<CompletionRing>(target.sink.cq)->PrefetchTail();
  own_.delivering = target.sink;
  const std::optional<SharedQueue::Claimed> taken =
      receive_is_held_ ? ResumeReceive(target, answer) : TakeReceive(target, answer);
  if (!taken) return std::nullopt;
  // A receive that is given back loses its place, so a mere move from RTR to RTS must not cause it.
  const uint32_t expected = status_.expected_psn;
  while (!Accept()) {
    if (status_.serial == peer_serial_ && Receives(status_) && status_.expected_psn == expected) {
      continue;
    }
    Abandon(target, *taken);
    *answer = kNoAnswer;
    return std::nullopt;
  }
  return taken;
}

ibv_wc_status Transport::CompleteReceive(const Target& target, const SharedQueue::Claimed& taken,
                                         const Message& message, ibv_wc_status status,
                                         uint8_t flags) {
  Slot& slot = target.queue.slot(taken.index);
  slot.length = message.length;
  slot.immediate = (flags & Slot::kImmediate) != 0 ? message.wr.imm_data : 0;
  slot.qpn = own_.attr.dest_qp_num;
  slot.slid = context_.device().lid.load(std::memory_order_relaxed);
  slot.status = status;
  slot.flags = flags;
  const bool failed = status != IBV_WC_SUCCESS;
  const bool solicited = failed || (message.wr.send_flags & IBV_SEND_SOLICITED) != 0;
  const bool published =
      target.queue.Finish(taken, Claim::kFilled) && Publish(target, taken, solicited);
  if (!published && !target.queue.header().alive) {
    return Refuse(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR);
  }
  if (!published) return Refuse(IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL);
  if (failed) {
    return Refuse(status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR,
                  kNoEvent);
  }
  if (target.queue.BelowLimit()) context_.Command({.op = Op::kSrqLimit, .page = target.sink.queue});
  target.queue.PrefetchNext();
  return IBV_WC_SUCCESS;
}

bool Transport::Publish(const Target& target, const SharedQueue::Claimed& taken, bool solicited) {
  CompletionRing& ring = *arena_.At<CompletionRing>(target.sink.cq);
  const std::optional<uint64_t> position = ring.Publish(target.sink.id, taken);
  if (!position) {
    context_.Command({.op = Op::kOverrunCq, .page = target.sink.cq});
  } else if (ring.WantsEvent(*position, solicited)) {
    context_.Command({.op = Op::kNotifyCq,
                      .number = solicited,
                      .page = target.sink.cq,
                      .value = static_cast<int64_t>(*position)});
  }
  own_.delivering.queue = 0;
  return position.has_value();
}

Copied Transport::Move(const Target& target, const Message& message, const ibv_sge* remote,
                       uint32_t access) {
  const bool read = access == IBV_ACCESS_REMOTE_READ;
  std::span<const iovec> data = message.data;
  std::vector<char> damaged;
  iovec whole;
  if (!read && message.length != 0 && TakeFault(arena_.NodeOf(*device_).corrupt)) {
    damaged.resize(message.length);
    Gather(message, damaged.data());
    FlipBit(damaged.data(), message.length);
    whole = {damaged.data(), damaged.size()};
    data = {&whole, 1};
  }
  return MoveBytes(target, data, message.length, remote, access);
}

Copied Transport::MoveBytes(const Target& target, std::span<const iovec> data, uint32_t length,
                            const ibv_sge* remote, uint32_t access) {
  const bool read = access == IBV_ACCESS_REMOTE_READ;
  ibv_sge rest = {};
  for (const iovec& part : data) {
    const uint32_t wanted = std::min<size_t>(part.iov_len, length);
    length -= wanted;
    for (uint32_t done = 0; done < wanted;) {
      if (rest.length == 0) rest = *remote++;
      // Only the list of a queue that has just been destroyed has an empty entry.
      if (rest.length == 0) return Copied::kRefused;
      const uint32_t step = std::min(rest.length, wanted - done);
      const Copied copied =
          context_.remote_memory().Copy(target, {rest.addr, step, rest.lkey}, access,
                                        static_cast<char*>(part.iov_base) + done, read);
      if (copied != Copied::kDone) return copied;
      done += step;
      rest = {rest.addr + step, rest.length - step, rest.lkey};
    }
  }
  return Copied::kDone;
}

ibv_wc_status Transport::AnswerTo(const Target& target, Copied failure) {
  if (failure == Copied::kRefused) return Refuse(IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
  if (failure == Copied::kFailed) return Refuse(IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL);
  // The retry will find a dead owner's queue destroyed.
  target_is_dying_ = arena_.At<ContextRecord>(target.owner)->running;
  return kNoAnswer;
}

ibv_wc_status Transport::Refuse(ibv_wc_status answer, int64_t event) {
  const QpStatus now = peer_->status.load();
  // The reason may have been read from a QP that was being destroyed, and that answers nothing.
  if (now.serial != peer_serial_ || (!Receives(now) && event != IBV_EVENT_QP_FATAL)) {
    return kNoAnswer;
  }
  context_.Command(AboutPeer(Op::kFailQp, event));
  return answer;
}

Request Transport::AboutPeer(Op op, int64_t value) const {
  return {.op = op,
          .node = device_->node,
          .rail = device_->rail,
          .number = own_.attr.dest_qp_num,
          .serial = peer_serial_,
          .value = value};
}

}  // namespace softhca
