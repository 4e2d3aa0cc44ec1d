// The requests that one send QP holds, oldest first. The device sees a slot's address as `wr_id`,
// which leads a completion back to the caller's request. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_RING_H_
#define CLIENT_LIB_ENDPOINT_RING_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <vector>

#include "xrcm/xrcm.h"

namespace xrcm::client {

class Destination;

struct Slot {
  // In `flags`: the library asked for a completion, and the caller does not see a successful one.
  static constexpr unsigned kForced = 1U << 31;

  bool completes() const { return (flags & (IBV_SEND_SIGNALED | kForced)) != 0; }

  uint64_t wr_id = 0;
  // In the order of ibv_send_wr, so that one move copies both.
  ibv_wr_opcode opcode{};
  unsigned flags = 0;
  // The end of the xrcm_completion that a success gets, so that one move copies all three.
  Destination* destination = nullptr;  // Null for a request of the library's own.
  xrcm_verdict verdict = XRCM_VERDICT_DELIVERED;
  uint32_t reserved = 0;
};

// `head` and `tail` may point one past the last slot, which then stands for the first. So the fast
// path only ever adds one to them, and `limit` sends a post to the slow path before it must wrap.
class Ring {
 public:
  void Reset(size_t capacity) {
    slots_ = std::vector<Slot>(capacity == 0 ? 0 : capacity + 1);
    head = limit = tail = slots_.data();
  }

  size_t size() const {
    const auto span = static_cast<ptrdiff_t>(slots_.size());
    return span == 0 ? 0 : static_cast<size_t>((head - tail + span) % span);
  }
  bool empty() const { return size() == 0; }
  size_t until_wrap() const { return static_cast<size_t>(slots_.data() + slots_.size() - head); }

  Slot* Wrap(Slot* slot) { return slot == slots_.data() + slots_.size() ? slots_.data() : slot; }
  Slot& Push() {
    head = Wrap(head);
    return *head++;
  }
  Slot& Pop() {
    tail = Wrap(tail);
    return *tail++;
  }
  // These two not while it is empty.
  const Slot& oldest() { return *Wrap(tail); }
  const Slot& newest() const { return head == slots_.data() ? slots_.back() : head[-1]; }
  bool IsSlot(uint64_t wr_id) const {
    return wr_id - reinterpret_cast<uintptr_t>(slots_.data()) < slots_.size() * sizeof(Slot);
  }
  size_t CountRequestsTo(const Destination* destination) {
    size_t count = 0;
    Slot* slot = tail;
    for (size_t left = size(); left > 0; --left, ++slot) {
      slot = Wrap(slot);
      if (slot->destination == destination) ++count;
    }
    return count;
  }

  Slot* head = nullptr;   // The next to fill.
  Slot* limit = nullptr;  // Slots up to here have CQ entries reserved. See CqBudget.
  Slot* tail = nullptr;   // The oldest that is not known to have finished.

 private:
  std::vector<Slot> slots_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_RING_H_
