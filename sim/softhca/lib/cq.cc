#include "sim/softhca/lib/cq.h"

#include <sched.h>

namespace softhca {
namespace {

// A simulated cluster has more processes than cores, so one that finds nothing to do gives way. It
// first spins for about a round trip, which a system call would lengthen.
constexpr uint32_t kPollsBeforeYielding = 128;
constexpr uint32_t kPollsBetweenYields = 16;
[[gnu::tls_model("initial-exec")]] thread_local uint32_t empty_polls = 0;

// Marks a word whose SRQ has been destroyed.
constexpr uint32_t kOrphanSink = 0;

[[gnu::noinline]] int FailOnOrphan() {
  constexpr int kMlx5PollError = -2;
  Warn(
      "ibv_poll_cq has met a completion of an XRC SRQ that was destroyed. mlx5 leaves those in the "
      "CQ, then fails the poll and loses the completions that it had taken");
  return kMlx5PollError;
}

}  // namespace

void NoteWork() { empty_polls = 0; }

Cq::Cq(Context& context, Page page, uint32_t capacity)
    : ibv_cq_ex{},
      context_(context),
      page_(page),
      ring_(*context.arena().At<CompletionRing>(page)),
      capacity_(capacity),
      sends_(std::make_unique_for_overwrite<SendCompletion[]>(capacity + 1)) {}

int Cq::Poll(int count, ibv_wc* wc) {
  context_.retrier().Poll();
  if (const int got = Drain(count, wc)) {
    NoteWork();
    return got;
  }
  if (ring_.failed.load(std::memory_order_relaxed)) return -EOVERFLOW;
  if (++empty_polls == kPollsBeforeYielding) {
    empty_polls -= kPollsBetweenYields;
    sched_yield();
  }
  return 0;
}

int Cq::Drain(int count, ibv_wc* wc) {
  const std::lock_guard lock(lock_);
  const uint64_t old_head = head_;
  int got = 0;
  while (got < count) {
    if (send_count_ != 0 && static_cast<int32_t>(head_ - Send(0).after) >= 0) {
      const SendCompletion& send = Send(0);
      wc[got] = {.wr_id = send.wr_id, .status = send.status, .qp_num = send.queue->qpn};
      if (send.status == IBV_WC_SUCCESS) {
        wc[got].opcode = send.opcode;
        wc[got].byte_len = send.length;
      }
      ++got;
      send.queue->retired.store(send.retired, std::memory_order_release);
      // Starting again at the front keeps a large CQ's memory untouched.
      first_send_ = --send_count_ == 0 ? 0 : first_send_ + 1;
    } else if (ring_.Has(head_)) {
      const Completion word = ring_.Read(head_++);
      if (word.sink == kOrphanSink) {
        got = FailOnOrphan();
        break;
      }
      got += Receive(word, &wc[got]);
    } else {
      break;
    }
  }
  if (got != 0 || head_ != old_head) GrantRoom();
  return got;
}

bool Cq::Receive(Completion word, ibv_wc* wc) {
  const auto found = sinks_.find(word.sink);
  if (found == sinks_.end() || !found->second.queue->Consume(word, wc)) return false;
  if (wc->status == IBV_WC_SUCCESS) wc->src_qp = found->second.src_qp;
  return true;
}

void Cq::LookAhead() {
  for (seen_ = std::max(seen_, head_); ring_.Has(seen_);) ++seen_;
}

void Cq::GrantRoom() {
  ring_.room.store(head_ + capacity_ - send_count_, std::memory_order_release);
}

void Cq::Push(SendCompletion completion) {
  std::unique_lock lock(lock_);
  LookAhead();
  if (seen_ - head_ + send_count_ >= capacity_ || ring_.failed.load(std::memory_order_relaxed)) {
    lock.unlock();
    context_.Command({.op = Op::kOverrunCq, .page = page_});
    return;
  }
  completion.after = seen_;
  Send(send_count_++) = completion;
  GrantRoom();
  lock.unlock();
  Notify(/*solicited=*/completion.status != IBV_WC_SUCCESS);
}

void Cq::Arm(bool solicited_only) {
  std::unique_lock lock(lock_);
  const bool any = !solicited_only || (ring_.armed & 3) == CompletionRing::kAny;
  ring_.armed = head_ << 2 | (any ? CompletionRing::kAny : CompletionRing::kSolicited);
  // Mellanox's adapters raise an event for what has not been polled yet, and programs count on it.
  const bool waiting = send_count_ != 0 || ring_.Has(head_);
  lock.unlock();
  if (waiting) Notify(/*solicited=*/false);
}

void Cq::Notify(bool solicited) {
  if (channel == nullptr || !ring_.WantsEvent(kAnyPosition, solicited)) return;
  context_.Command({.op = Op::kNotifyCq,
                    .number = solicited,
                    .page = page_,
                    .value = static_cast<int64_t>(kAnyPosition)});
}

uint32_t Cq::NewSink() {
  // Numbers rest before they come back, since a late word may still name an old one.
  const std::lock_guard lock(lock_);
  do {
    last_sink_ = (last_sink_ + 1) % Completion::kSinks;
  } while (last_sink_ == kOrphanSink || sinks_.contains(last_sink_));
  return last_sink_;
}

void Cq::AddSink(uint32_t id, ReceiveQueue* queue, uint32_t src_qp) {
  const std::lock_guard lock(lock_);
  sinks_[id] = {queue, src_qp};
}

void Cq::DiscardReceives(uint32_t id) {
  const std::lock_guard lock(lock_);
  Discard(id);
}

void Cq::RemoveSink(uint32_t id) {
  const std::lock_guard lock(lock_);
  Discard(id);
  sinks_.erase(id);
}

void Cq::OrphanSink(uint32_t id) {
  const std::lock_guard lock(lock_);
  LookAhead();
  for (uint64_t position = head_; position < seen_; ++position) {
    if (ring_.Read(position).sink == id) ring_.Rewrite(position, {.sink = kOrphanSink});
  }
  sinks_.erase(id);
}

// Closes the gaps by moving the other words towards the tail, as mlx5 does.
void Cq::Discard(uint32_t id) {
  LookAhead();
  uint64_t kept_from = seen_;
  for (uint64_t position = seen_; position-- > head_;) {
    const Completion word = ring_.Has(position) ? ring_.Read(position) : Completion{.sink = id};
    if (word.sink != id) {
      ring_.Rewrite(--kept_from, word);
    } else if (ReceiveQueue* queue = sinks_.at(id).queue; queue->header().alive) {
      queue->Consume(word, nullptr);
    }
  }
  head_ = kept_from;
  GrantRoom();
}

void Cq::DiscardSends(const SendProgress* queue) {
  const std::lock_guard lock(lock_);
  uint32_t kept = 0;
  for (uint32_t index = 0; index < send_count_; ++index) {
    if (Send(index).queue != queue) Send(kept++) = Send(index);
  }
  send_count_ = kept;
  GrantRoom();
}

}  // namespace softhca
