// The Kernel's QPs: creation, shared handles, changes of state and errors.

#include <cerrno>

#include "sim/softhca/broker/kernel.h"
#include "sim/softhca/broker/qp_rules.h"

namespace softhca {
namespace {

// How long Linux waits for a neighbour that does not answer.
constexpr auto kNeighbourTimeout = std::chrono::seconds(1);

// A sender may be advancing the PSN meanwhile.
void SetState(QpRecord& record, ibv_qp_state state) {
  QpStatus old = record.status.load();
  while (!record.status.compare_exchange_weak(old, {old.serial, state, old.expected_psn})) {
  }
}

}  // namespace

int Kernel::CreateQp(Context& context, Call& call) {
  const Request& request = call.request;
  const auto type = static_cast<ibv_qp_type>(request.value);
  const auto xrcd = context.xrcds.find(request.handle);
  if (type == IBV_QPT_XRC_RECV && xrcd == context.xrcds.end()) return EINVAL;
  Device& device = *context.device;
  const std::optional<uint32_t> qpn = device.qpns.Take();
  if (!qpn) return ENOMEM;
  const uint32_t handle = context.NextHandle();
  Sink sink = request.sink;
  const bool owns_queue = type == IBV_QPT_RC && sink.queue == 0;
  if (owns_queue && (sink.queue = CreateQueue(context, request, {&context, handle})) == 0) {
    device.qpns.Give(*qpn);
    return ENOMEM;
  }

  QpRecord& record = *arena_.Qp(*device.record, *qpn);
  record.type = type;
  record.xrcd = type == IBV_QPT_XRC_RECV ? xrcd->second : 0;
  record.pd = request.pd;
  record.sink = sink;
  record.delivering = {};
  record.attr = {};
  const uint32_t serial = NextSerial();
  record.status = {serial, IBV_QPS_RESET, 0};

  device.qps[*qpn] = {.creator = &context,
                      .creator_handle = handle,
                      .send_cq = request.page,
                      .owns_queue = owns_queue};
  context.qps[handle] = *qpn;
  call.reply = {.handle = handle,
                .number = *qpn,
                .serial = serial,
                .page = sink.queue,
                .done_at = Occupy(device, costs_.create)};
  return 0;
}

int Kernel::OpenQp(Context& context, Call& call) {
  Device& device = *context.device;
  const uint32_t qpn = call.request.number;
  const auto xrcd = context.xrcds.find(call.request.handle);
  const auto qp = device.qps.find(qpn);
  if (xrcd == context.xrcds.end() || qp == device.qps.end() ||
      arena_.Qp(*device.record, qpn)->xrcd != xrcd->second) {
    return EINVAL;
  }
  ++qp->second.handles;
  call.reply.handle = context.NextHandle();
  call.reply.number = qpn;
  context.qps[call.reply.handle] = qpn;
  return 0;
}

int Kernel::ModifyQp(Context& context, Call& call) {
  const auto found = context.qps.find(call.request.handle);
  if (found == context.qps.end()) return EINVAL;
  Device& device = *context.device;
  if (device.refuses_modify) return EBUSY;
  QpRecord& record = *arena_.Qp(*device.record, found->second);
  const ibv_qp_attr& attr = call.request.attr;
  const int mask = EffectiveMask(record.type, static_cast<int>(call.request.value));
  if (const int error = CheckModify(fabric_, *device.record, record, attr, mask)) {
    if (error == ETIMEDOUT) call.reply.done_at = Clock::now() + kNeighbourTimeout;
    return error;
  }

  CopyAttributes(attr, mask, record.attr);
  const uint32_t serial = record.status.load().serial;
  if ((mask & IBV_QP_STATE) != 0) {
    if (attr.qp_state == IBV_QPS_RESET) {
      record.status = {NextSerial(), IBV_QPS_RESET, 0};
      record.attr = {};
      LoseHeldReceive(device, device.qps.at(found->second));
    } else if (attr.qp_state == IBV_QPS_RTR) {
      record.status = {serial, IBV_QPS_RTR, attr.rq_psn & kMask24};
    } else if (attr.qp_state == IBV_QPS_ERR) {
      FailQp(device, found->second, serial, kNoEvent);
    } else {
      SetState(record, attr.qp_state);
    }
  }
  call.reply.serial = record.status.load().serial;
  call.reply.done_at = Occupy(device, costs_.modify);
  return 0;
}

int Kernel::DestroyQp(Context& context, uint32_t handle, Reply* reply) {
  const auto entry = context.qps.extract(handle);
  if (!entry) return EINVAL;
  Device& device = *context.device;
  const uint32_t qpn = entry.mapped();
  Qp& qp = device.qps.at(qpn);
  if (qp.creator == &context && qp.creator_handle == handle) qp.creator = nullptr;
  if (--qp.handles != 0) return 0;

  QpRecord& record = *arena_.Qp(*device.record, qpn);
  record.status = QpStatus{};
  LoseHeldReceive(device, qp);
  if (qp.owns_queue) DestroyQueue(record.sink.queue);
  device.qps.erase(qpn);
  device.qpns.Give(qpn);
  if (reply != nullptr) reply->done_at = Occupy(device, device.destroy_time);
  return 0;
}

// Null if that life of the QP has ended.
Kernel::Qp* Kernel::FindQp(Device& device, uint32_t qpn, uint32_t serial) {
  const auto found = device.qps.find(qpn);
  if (found == device.qps.end() || arena_.Qp(*device.record, qpn)->status.load().serial != serial) {
    return nullptr;
  }
  return &found->second;
}

void Kernel::Establish(Device& device, uint32_t qpn, uint32_t serial) {
  Qp* qp = FindQp(device, qpn, serial);
  if (qp != nullptr && std::exchange(qp->established, serial) != serial && qp->creator != nullptr) {
    qp->creator->events.Push({IBV_EVENT_COMM_EST, qp->creator_handle});
  }
}

// On a QP that is already in ERR, this flushes the receives that were posted since.
void Kernel::FailQp(Device& device, uint32_t qpn, uint32_t serial, int64_t event) {
  Qp* qp = FindQp(device, qpn, serial);
  if (qp == nullptr) return;
  QpRecord& record = *arena_.Qp(*device.record, qpn);
  const QpStatus status = record.status.load();
  if (status.state == IBV_QPS_RESET) return;

  SetState(record, IBV_QPS_ERR);
  if (const auto held = std::exchange(qp->held, std::nullopt)) Flush(held->sink, held->taken, qpn);
  if (status.state != IBV_QPS_ERR && qp->creator != nullptr) {
    EventQueue<Event>& events = qp->creator->events;
    if (event != kNoEvent) events.Push({static_cast<uint32_t>(event), qp->creator_handle});
    if (record.type == IBV_QPT_RC ? !qp->owns_queue
                                  : record.type == IBV_QPT_XRC_RECV && device.raises_last_wqe) {
      events.Push({IBV_EVENT_QP_LAST_WQE_REACHED, qp->creator_handle});
    }
  }
  if (!qp->owns_queue) return;
  const SharedQueue queue(arena_.At<QueueHeader>(record.sink.queue));
  while (const auto taken = queue.Take(/*context=*/0)) Flush(record.sink, *taken, qpn);
}

void Kernel::Flush(const Sink& sink, const SharedQueue::Claimed& taken, uint32_t qpn) {
  if (!queues_.contains(sink.queue)) return;
  const SharedQueue queue(arena_.At<QueueHeader>(sink.queue));
  Slot& slot = queue.slot(taken.index);
  slot.status = IBV_WC_WR_FLUSH_ERR;
  slot.qpn = qpn;
  queue.Finish(taken, Claim::kFilled);
  Complete(sink, taken);
}

// The broker takes the claim over, because the receive stays with the QP if the sender dies.
int Kernel::HoldReceive(Device& device, const Request& request) {
  Qp* qp = FindQp(device, request.number, request.serial);
  if (qp == nullptr || qp->held || !queues_.contains(request.sink.queue) ||
      arena_.Qp(*device.record, request.number)->status.load().state == IBV_QPS_ERR) {
    return ENOENT;
  }
  HeldReceive held = {request.sink, request.receive};
  const SharedQueue queue(arena_.At<QueueHeader>(held.sink.queue));
  if (!queue.HandOver(held.taken, /*context=*/0)) return ENOENT;
  qp->held = held;
  return 0;
}

int Kernel::ResumeReceive(const Context& sender, Device& device, Call& call) {
  Qp* qp = FindQp(device, call.request.number, call.request.serial);
  if (qp == nullptr || !qp->held) return ENOENT;
  HeldReceive held = *std::exchange(qp->held, std::nullopt);
  // The SRQ's number may have gone to a newer SRQ since the message began.
  if (held.sink.queue != call.request.sink.queue || !queues_.contains(held.sink.queue)) {
    return ESTALE;
  }
  SharedQueue(arena_.At<QueueHeader>(held.sink.queue)).HandOver(held.taken, sender.record->serial);
  call.reply.receive = held.taken;
  return 0;
}

// InfiniBand gives such a receive back only on the way through ERR.
void Kernel::LoseHeldReceive(Device& device, Qp& qp) {
  if (qp.held && !qp.owns_queue && queues_.contains(qp.held->sink.queue)) ++device.lost_receives;
  qp.held.reset();
}

}  // namespace softhca
