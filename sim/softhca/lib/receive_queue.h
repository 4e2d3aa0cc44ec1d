// The owner's side of a receive queue: an SRQ, or an RC QP's own. Any thread may use it.

#ifndef SIM_SOFTHCA_LIB_RECEIVE_QUEUE_H_
#define SIM_SOFTHCA_LIB_RECEIVE_QUEUE_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "sim/softhca/lib/context.h"
#include "sim/softhca/lib/spin_lock.h"

namespace softhca {

class ReceiveQueue {
 public:
  // The shape that holds `depth` requests, when the program asked for `wanted`.
  static QueueShape Shape(uint32_t depth, uint32_t wanted, uint32_t sges);

  ReceiveQueue(Context& context, Page page, uint32_t depth);

  Page page() const { return page_; }
  QueueHeader& header() const { return shared_.header(); }

  [[gnu::flatten]] int Post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);

  // Turns a word of a completion ring into a completion, and frees its slot. False if the word
  // stands for none. Without `wc` the completion is thrown away.
  bool Consume(Completion word, ibv_wc* wc);

  // Forgets every request, as a move to RESET does.
  void Clear();

 private:
  char* Translate(const ibv_sge& sge) const;
  ibv_wc_status Scatter(uint32_t index, uint32_t length) const;

  Context& context_;
  const Page page_;
  const SharedQueue shared_;
  const uint32_t pd_;
  const uint32_t depth_;
  SpinLock lock_;
  // Slots are used from the lowest up, so that a deep queue touches only what it needs.
  uint32_t untouched_ = 0;
  std::vector<uint16_t> free_;
  const std::unique_ptr<uint64_t[]> wr_ids_;
};

struct Srq : Object, ibv_srq {
  void Fill(ibv_async_event& event) override { event.element.srq = this; }

  std::unique_ptr<ReceiveQueue> queue;
  ibv_srq_attr sizes;
  uint32_t number;
  class Cq* cq;  // With `sink`, for an XRC SRQ only.
  uint32_t sink;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_RECEIVE_QUEUE_H_
