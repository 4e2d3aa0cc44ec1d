#include "sim/softhca/lib/send_queue.h"

#include <algorithm>
#include <mutex>

#include "sim/softhca/lib/mapping_watch.h"

namespace softhca {
namespace {

constexpr uint8_t kRetryForEver = 7;
// How often a request in flight is moved on when the program does not poll.
constexpr auto kFlightStep = std::chrono::microseconds(100);
constexpr auto kLongestExit = std::chrono::seconds(30);

// InfiniBand's codes: 1 is 0.01 ms, two more double it, and 0 is the longest.
Clock::duration RnrDelay(uint8_t code) {
  if (code == 0) code = 32;
  const int tens = code == 1 ? 1 : (2 + code % 2) << (code / 2 - 1);
  return std::chrono::microseconds(10) * tens;
}

std::optional<ibv_wc_opcode> CompletionOpcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
      return IBV_WC_SEND;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    default:
      return std::nullopt;
  }
}

bool IsInline(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) != 0 && !Fetches(wr.opcode);
}

}  // namespace

void StoredRequest::SetSges(std::span<const ibv_sge> list) {
  sges.assign(list.begin(), list.end());
  wr.sg_list = sges.data();
  wr.num_sge = static_cast<int>(sges.size());
}

void StoredRequest::AppendInline(const void* data, size_t length) {
  bytes.insert(bytes.end(), static_cast<const char*>(data),
               static_cast<const char*>(data) + length);
  const ibv_sge all = {reinterpret_cast<uintptr_t>(bytes.data()),
                       static_cast<uint32_t>(bytes.size())};
  SetSges({&all, 1});
  wr.send_flags |= IBV_SEND_INLINE;
}

SendQueue::SendQueue(Context& context, Cq& cq, const Reply& created, const ibv_qp_cap& cap,
                     bool signal_all)
    : context_(context),
      cq_(cq),
      record_(*context.arena().Qp(context.device(), created.number)),
      cap_(cap),
      signal_all_(signal_all),
      has_bandwidth_(context.arena().fabric().bandwidth != 0),
      serial_(created.serial),
      progress_{created.number, 0},
      transport_(context, record_, created.number) {
  if (const std::optional<uint32_t> seed = context.arena().fabric().in_flight_seed) {
    plan_.emplace(*seed, context.device().node, context.NextSendQueue());
  }
  runs_at_once_ = !plan_ && !has_bandwidth_;
}

int SendQueue::Post(ibv_send_wr* wr, ibv_send_wr** bad_wr, bool all_or_none) {
  std::unique_lock lock(lock_);
  if (all_or_none) {
    uint32_t ahead = 0;
    for (const ibv_send_wr* each = wr; each != nullptr; each = each->next) {
      if (const int error = Check(*each, ahead++)) return Result(error);
    }
  }
  const bool was_idle = Idle();
  int error = 0;
  for (; wr != nullptr; wr = wr->next) {
    error = Check(*wr, 0);
    if (error != 0) {
      *bad_wr = wr;
      break;
    }
    ++posted_;
    if (Idle() && runs_at_once_ && State() == IBV_QPS_RTS) {
      RunAtOnce(*wr);
    } else {
      Store(*wr);
    }
  }
  const bool starts_waiting = was_idle && !Idle();
  lock.unlock();
  if (starts_waiting) StartWaiting();
  return Result(error);
}

// An error or a flush needs no waiting, so it completes here.
void SendQueue::StartWaiting() {
  if (plan_) {
    context_.retrier().Watch(this, kFlightStep);
  } else if (Retry(Clock::now())) {
    context_.retrier().Watch(this, Retrier::kShortestSleep);
  }
}

int SendQueue::Check(const ibv_send_wr& wr, uint32_t ahead) const {
  if (State() < IBV_QPS_RTS || !CompletionOpcode(wr.opcode) || wr.num_sge < 0) return EINVAL;
  // mlx5 gives ENOMEM for whatever does not fit.
  if (posted_ + ahead - progress_.retired.load(std::memory_order_acquire) >= cap_.max_send_wr ||
      static_cast<uint32_t>(wr.num_sge) > cap_.max_send_sge) {
    return ENOMEM;
  }
  if (!IsInline(wr)) return 0;
  uint64_t length = 0;
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) length += sge.length;
  return length > cap_.max_inline_data ? ENOMEM : 0;
}

void SendQueue::RunAtOnce(const ibv_send_wr& wr) {
  uint32_t length = 0;
  const ibv_wc_status answer = Deliver(wr, &length);
  if (answer == IBV_WC_SUCCESS && !transport_.answers_lost()) return Complete(wr, answer, length);
  Pending& pending = Store(wr);
  pending.length = length;
  NoteDelivery(pending, answer);
}

template <typename Action>
ibv_wc_status SendQueue::WithMessage(const ibv_send_wr& wr, uint32_t* length,
                                     const Action& action) {
  const uint32_t access = Fetches(wr.opcode) ? IBV_ACCESS_LOCAL_WRITE : 0;
  const bool atomic = IsAtomic(wr.opcode);
  iovec parts[kMaxSges];
  size_t count = 0;
  uint64_t total = 0;
  for (ibv_sge sge : std::span(wr.sg_list, wr.num_sge)) {
    if (sge.length == 0) continue;
    if (atomic) sge.length = sizeof(uint64_t);  // mlx5 does not look at it.
    char* data = IsInline(wr) ? reinterpret_cast<char*>(sge.addr)
                              : context_.arena().Translate(context_.device(), sge.lkey, record_.pd,
                                                           sge.addr, sge.length, access);
    if (data == nullptr) return IBV_WC_LOC_PROT_ERR;
    parts[count++] = {data, sge.length};
    total += sge.length;
  }
  if (total > kMaxMessage || (atomic && count != 1)) return IBV_WC_LOC_LEN_ERR;
  *length = total;
  return action(Message{wr, {parts, count}, *length});
}

ibv_wc_status SendQueue::Deliver(const ibv_send_wr& wr, uint32_t* length) {
  return WithMessage(wr, length, [this](const Message& all) { return transport_.Deliver(all); });
}

bool SendQueue::DeliverNext(Clock::time_point now) {
  if (undelivered_.empty() || State() != IBV_QPS_RTS) return false;
  Pending& next = undelivered_.front();
  const bool blocked = !unanswered_.empty() &&
                       (!next.flight.pipelined || unanswered_.back().answer != IBV_WC_SUCCESS);
  if (blocked || now < next.due) return false;

  const MappingWatch::LocalCopy copying;
  if (const Clock::duration gap = std::exchange(next.flight.to_finish, {}); gap.count() != 0) {
    WithMessage(next.request.wr, &next.length, [&](const Message& message) {
      if (transport_.DeliverHead(message, next.flight.head_in_256ths)) next.due = now + gap;
      return IBV_WC_SUCCESS;
    });
    return true;
  }
  if (!NoteDelivery(next, Deliver(next.request.wr, &next.length))) return false;
  if (has_bandwidth_ && next.answer == IBV_WC_SUCCESS) {
    next.due = std::max(
        next.due, transport_.TakeBandwidth(next.length, Fetches(next.request.wr.opcode), now));
  }
  return true;
}

bool SendQueue::NoteDelivery(Pending& pending, ibv_wc_status answer) {
  const bool local = answer == IBV_WC_LOC_PROT_ERR || answer == IBV_WC_LOC_LEN_ERR;
  const bool lost = !local && transport_.answers_lost();
  if (answer == kNoAnswer || answer == kReceiverNotReady) {
    // Only the oldest request uses up retries.
    if (lost) answer = kNoAnswer;
    if (!unanswered_.empty() || MayRetry(answer)) return false;
  } else {
    pending.answer_lost = lost;
    if (unanswered_.empty()) wait_ = {};
  }
  pending.answer = answer;
  if (plan_) pending.due = Clock::now() + pending.flight.to_answer;
  unanswered_.splice(unanswered_.end(), undelivered_, undelivered_.begin());
  return true;
}

std::optional<ibv_wc_status> SendQueue::Outcome(Pending& oldest, Clock::time_point now) {
  if (State() != IBV_QPS_RTS) return IBV_WC_WR_FLUSH_ERR;
  if (!oldest.answer || now < oldest.due) return std::nullopt;
  if (plan_ && oldest.answer == IBV_WC_SUCCESS && !oldest.answer_lost) {
    // An answer that meets a broken link is lost. The requester then sends the request again, and
    // the responder acknowledges the duplicate if it still receives.
    const bool resent = wait_.reason == kNoAnswer;
    if (resent ? transport_.Reach() : transport_.Routed()) return IBV_WC_SUCCESS;
  } else if (!oldest.answer_lost) {
    return oldest.answer;
  }
  return MayRetry(kNoAnswer) ? std::nullopt : std::optional(kNoAnswer);
}

bool SendQueue::CompleteOldest(Clock::time_point now) {
  std::list<Pending>& list = !unanswered_.empty() ? unanswered_ : undelivered_;
  if (list.empty()) return false;
  const std::optional<ibv_wc_status> status = Outcome(list.front(), now);
  if (!status) return false;
  if (status != IBV_WC_SUCCESS && status != IBV_WC_WR_FLUSH_ERR) MoveToErr(*status);
  Complete(list.front().request.wr, *status, list.front().length);
  list.pop_front();
  wait_ = {};
  return true;
}

void SendQueue::MoveToErr(ibv_wc_status cause) {
  context_.Command({.op = Op::kFailQp,
                    .node = context_.device().node,
                    .rail = context_.device().rail,
                    .number = progress_.qpn,
                    .serial = serial_,
                    .value = kNoEvent,
                    .status = cause,
                    .attr = record_.attr});
}

void SendQueue::Complete(const ibv_send_wr& wr, ibv_wc_status status, uint32_t length) {
  NoteWork();
  ++finished_;
  if (status != IBV_WC_SUCCESS || signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED) != 0) {
    // An adapter reports a length only for data that came in.
    cq_.Push({.wr_id = wr.wr_id,
              .queue = &progress_,
              .retired = finished_,
              .length = Fetches(wr.opcode) ? length : 0,
              .status = status,
              .opcode = *CompletionOpcode(wr.opcode)});
  }
}

// Attempts are made more often than an adapter's, but only one in each period counts. However long
// this process was kept from running, that costs it one retry.
bool SendQueue::MayRetry(ibv_wc_status reason) {
  const ibv_qp_attr& attr = record_.attr;
  const bool rnr = reason == kReceiverNotReady;
  const Clock::time_point now = Clock::now();
  if (wait_.reason != reason) {
    // An RNR NAK comes at once, whereas silence takes a period to notice.
    wait_ = {reason, now, now, rnr ? attr.rnr_retry : attr.retry_cnt + 1};
    if (rnr ? attr.rnr_retry == kRetryForEver : attr.timeout == 0) {
      wait_.period_end = Clock::time_point::max();
    }
  }
  if (now < wait_.period_end) return true;
  // An adapter would answer from pinned pages, however long a busy machine takes over an exit.
  if (transport_.target_is_dying() && now - wait_.since < kLongestExit) {
    wait_.period_end = now + Retrier::kShortestSleep;
    return true;
  }
  wait_.period_end = now + (rnr ? RnrDelay(transport_.rnr_timer())
                                : std::chrono::nanoseconds(int64_t{4096} << attr.timeout));
  return wait_.periods_left-- > 0;
}

SendQueue::Pending& SendQueue::Store(const ibv_send_wr& wr) {
  Pending& pending = undelivered_.emplace_back(Pending{{wr}});
  const std::span sges(wr.sg_list, wr.num_sge);
  pending.request.SetSges(sges);
  if (IsInline(wr)) {
    for (const ibv_sge& sge : sges) {
      pending.request.AppendInline(reinterpret_cast<void*>(sge.addr), sge.length);
    }
  }
  if (plan_) {
    pending.flight = plan_->Next();
    pending.due = Clock::now() + pending.flight.to_arrive;
  } else {
    pending.flight.pipelined = has_bandwidth_;
  }
  return pending;
}

std::optional<Clock::time_point> SendQueue::Retry(Clock::time_point now) {
  // Backing off keeps hundreds of waiting processes from filling the cores with wake-ups.
  constexpr Clock::duration kLongestSleep = std::chrono::milliseconds(20);
  const std::lock_guard lock(lock_);
  // A device that has gone completes nothing, not even with an error.
  if (context_.record().destroyed) return std::nullopt;
  while (DeliverNext(now) || CompleteOldest(now)) {
  }
  if (Idle()) return std::nullopt;
  if (wait_.reason == IBV_WC_SUCCESS) return now + kFlightStep;
  const auto sleep =
      std::clamp<Clock::duration>(now - wait_.since, Retrier::kShortestSleep, kLongestSleep);
  return std::min(wait_.period_end, now + sleep);
}

void SendQueue::SetPsn(uint32_t psn) {
  const std::lock_guard lock(lock_);
  transport_.Restart(psn);
}

uint32_t SendQueue::psn() {
  const std::lock_guard lock(lock_);
  return transport_.psn();
}

void SendQueue::Reset(uint32_t serial) {
  const std::lock_guard lock(lock_);
  serial_ = serial;
  unanswered_.clear();
  undelivered_.clear();
  wait_ = {};
  transport_.Restart(0);
  cq_.DiscardSends(&progress_);
  progress_.retired = finished_ = posted_ = 0;
}

ibv_qp_state SendQueue::State() const {
  // Once the device has gone, the record may be another QP's.
  const QpStatus status = record_.status.load(std::memory_order_acquire);
  return status.serial == serial_ ? static_cast<ibv_qp_state>(status.state) : IBV_QPS_ERR;
}

}  // namespace softhca
