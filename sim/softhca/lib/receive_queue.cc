#include "sim/softhca/lib/receive_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <span>

namespace softhca {

QueueShape ReceiveQueue::Shape(uint32_t depth, uint32_t wanted, uint32_t sges) {
  // Two copies through the queue beat one system call up to about this size.
  constexpr uint32_t kLongestSpill = 16 << 10;
  constexpr uint32_t kSpillBudget = 2 << 20;
  return {.slots = std::bit_ceil(depth),
          .sges = std::max(sges, 1U),
          .spill = std::min(kLongestSpill, kSpillBudget / std::bit_ceil(wanted))};
}

ReceiveQueue::ReceiveQueue(Context& context, Page page, uint32_t depth)
    : context_(context),
      page_(page),
      shared_(context.arena().At<QueueHeader>(page)),
      pd_(header().pd),
      depth_(depth),
      wr_ids_(std::make_unique_for_overwrite<uint64_t[]>(depth)) {
  free_.reserve(depth);
}

char* ReceiveQueue::Translate(const ibv_sge& sge) const {
  return context_.arena().Translate(context_.device(), sge.lkey, pd_, sge.addr, sge.length,
                                    IBV_ACCESS_LOCAL_WRITE);
}

int ReceiveQueue::Post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  const uint32_t max_sges = shared_.shape().sges;
  const std::lock_guard lock(lock_);
  for (; wr != nullptr; wr = wr->next) {
    const bool full = free_.empty() && untouched_ == depth_;
    if (full || static_cast<uint32_t>(wr->num_sge) > max_sges) {
      *bad_wr = wr;
      return Result(full ? ENOMEM : EINVAL);
    }
    const uint32_t index = free_.empty() ? untouched_++ : free_.back();
    if (!free_.empty()) free_.pop_back();

    // A bad key is an error only once a message needs that segment.
    uint64_t capacity = 0, usable = 0;
    ibv_sge* stored = shared_.sges(index);
    for (const ibv_sge& sge : std::span(wr->sg_list, wr->num_sge)) {
      if (sge.length == 0) continue;
      *stored++ = sge;
      if (usable == capacity && Translate(sge) != nullptr) usable += sge.length;
      capacity += sge.length;
    }
    Slot& slot = shared_.slot(index);
    slot.capacity = std::min<uint64_t>(capacity, kMaxMessage);
    slot.usable = std::min<uint64_t>(usable, kMaxMessage);
    wr_ids_[index] = wr->wr_id;
    shared_.Post(index);
  }
  return 0;
}

bool ReceiveQueue::Consume(Completion word, ibv_wc* wc) {
  const uint32_t index = word.slot;
  if (index >= depth_) return false;
  Slot& slot = shared_.slot(index);
  slot.Prefetch();
  const std::lock_guard lock(lock_);
  const Claim claim = slot.claim.load(std::memory_order_acquire);
  if ((claim.position & 0xff) != word.tag) return false;
  if (claim.state == Claim::kAbandoned) shared_.Post(index);
  if (claim.state != Claim::kFilled) return false;

  if (wc != nullptr) {
    *wc = {.wr_id = wr_ids_[index],
           .status = static_cast<ibv_wc_status>(slot.status),
           .qp_num = slot.qpn};
    if (wc->status == IBV_WC_SUCCESS && (slot.flags & Slot::kPayloadInRing) != 0) {
      wc->status = Scatter(index, slot.length);
    }
    // As on an adapter, a failed completion has no more than the fields above.
    if (wc->status == IBV_WC_SUCCESS) {
      wc->opcode = (slot.flags & Slot::kWrite) != 0 ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
      wc->byte_len = slot.length;
      wc->imm_data = slot.immediate;
      wc->wc_flags = (slot.flags & Slot::kImmediate) != 0 ? IBV_WC_WITH_IMM : 0;
      wc->slid = slot.slid;
    }
  }
  slot.claim.store({}, std::memory_order_relaxed);
  free_.push_back(index);
  return true;
}

ibv_wc_status ReceiveQueue::Scatter(uint32_t index, uint32_t length) const {
  const char* payload = shared_.Payload(index, length);
  for (const ibv_sge* sge = shared_.sges(index); length != 0; ++sge) {
    // The region may have gone since the request was posted.
    char* buffer = Translate(*sge);
    if (buffer == nullptr) return IBV_WC_LOC_PROT_ERR;
    const uint32_t part = std::min(length, sge->length);
    std::memcpy(buffer, payload, part);
    payload += part;
    length -= part;
  }
  return IBV_WC_SUCCESS;
}

void ReceiveQueue::Clear() {
  const std::lock_guard lock(lock_);
  while (shared_.Take(context_.serial())) {
  }
  while (untouched_ != 0) shared_.slot(--untouched_).claim = Claim{};
  free_.clear();
}

}  // namespace softhca
