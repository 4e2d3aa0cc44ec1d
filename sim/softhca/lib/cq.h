// A completion queue. It merges, in order of arrival, the ring that senders publish receives on and
// the completions of this process's own send queues. Any thread may use it.

#ifndef SIM_SOFTHCA_LIB_CQ_H_
#define SIM_SOFTHCA_LIB_CQ_H_

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "sim/softhca/lib/context.h"
#include "sim/softhca/lib/receive_queue.h"
#include "sim/softhca/lib/spin_lock.h"

namespace softhca {

// What a send queue's completions need of it.
struct SendProgress {
  uint32_t qpn;
  // How many requests have left the queue. As on an adapter, one leaves only when its completion,
  // or a later one, is polled.
  std::atomic<uint32_t> retired;
};

struct SendCompletion {
  uint64_t wr_id;
  SendProgress* queue;
  uint32_t retired;
  uint32_t length;
  ibv_wc_status status : 16;
  ibv_wc_opcode opcode : 16;
  uint32_t after;  // Set by the CQ: the low bits of the ring's position when this came.
};

// ibv_cq_ex begins with the fields of ibv_cq.
class Cq : public Object, public ibv_cq_ex {
 public:
  Cq(Context& context, Page page, uint32_t capacity);

  static Cq* Of(ibv_cq* cq) { return static_cast<Cq*>(reinterpret_cast<ibv_cq_ex*>(cq)); }
  void Fill(ibv_async_event& event) override { event.element.cq = ibv_cq_ex_to_cq(this); }
  Page page() const { return page_; }

  [[gnu::flatten]] int Poll(int count, ibv_wc* wc);
  void Arm(bool solicited_only);

  // A sink names one source of receive completions on the ring.
  uint32_t NewSink();
  void AddSink(uint32_t id, ReceiveQueue* queue, uint32_t src_qp);
  void DiscardReceives(uint32_t id);
  void RemoveSink(uint32_t id);
  // Removes the sink but not its completions, each of which will fail a poll.
  void OrphanSink(uint32_t id);

  void Push(SendCompletion completion);
  void DiscardSends(const SendProgress* queue);

  // For ibv_start_poll and what follows it.
  std::mutex batch;
  ibv_wc current = {};

 private:
  struct Source {
    ReceiveQueue* queue;
    uint32_t src_qp;
  };

  int Drain(int count, ibv_wc* wc);
  bool Receive(Completion word, ibv_wc* wc);
  // Moves `seen_` to the end of what has been published.
  void LookAhead();
  void GrantRoom();
  void Discard(uint32_t id);
  void Notify(bool solicited);
  SendCompletion& Send(uint32_t index) { return sends_[(first_send_ + index) & capacity_]; }

  Context& context_;
  const Page page_;
  CompletionRing& ring_;
  const uint32_t capacity_;  // One less than a power of two.
  SpinLock lock_;
  uint64_t head_ = 0;
  uint64_t seen_ = 0;
  const std::unique_ptr<SendCompletion[]> sends_;
  uint32_t first_send_ = 0;
  uint32_t send_count_ = 0;
  std::map<uint32_t, Source> sinks_;
  uint32_t last_sink_ = 0;
};

// Tells the next polls of this thread that it has done something, so that they do not yield.
void NoteWork();

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_CQ_H_
