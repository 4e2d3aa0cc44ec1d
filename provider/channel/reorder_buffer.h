// Puts the packets of one peer back in order, and drops repeats. Its channel owns it.
//
// A gap in the sequence numbers has one of two causes. The missing packet may be waiting, not yet
// polled, on another rail; or its sender has given it up. So a packet behind a gap is held until
// the gap fills, or until the caller knows that it never will.

#ifndef PROVIDER_CHANNEL_REORDER_BUFFER_H_
#define PROVIDER_CHANNEL_REORDER_BUFFER_H_

#include <algorithm>
#include <cstdint>
#include <forward_list>
#include <vector>

#include "provider/common/io_vector.h"

namespace xrcm::ofi {

class ReorderBuffer {
 public:
  // 1 for the packet that is due, more behind a gap, and 0 or less for a repeat. Numbers wrap.
  int32_t DistanceTo(uint32_t sequence) const { return static_cast<int32_t>(sequence - last_); }
  // Notes that the caller passes this packet on. All lower numbers are repeats from now on.
  void AdvanceTo(uint32_t sequence) { last_ = sequence; }

  bool holds_packets() const { return !held_.empty(); }

  // Keeps a copy of a packet that is behind a gap.
  void Hold(uint32_t sequence, Bytes packet) {
    auto before = held_.before_begin();
    for (auto next = held_.begin();
         next != held_.end() && DistanceTo(next->sequence) <= DistanceTo(sequence); ++next) {
      if (next->sequence == sequence) return;
      before = next;
    }
    held_.insert_after(before, {sequence, {packet.begin(), packet.end()}});
  }

  // Calls `deliver` with the held packets that are due, or with all if `skip_gaps`.
  template <typename Deliver>
  void Release(bool skip_gaps, const Deliver& deliver) {
    while (!held_.empty() && (skip_gaps || DistanceTo(held_.front().sequence) == 1)) {
      AdvanceTo(held_.front().sequence);
      deliver(Bytes(held_.front().bytes));
      held_.pop_front();
    }
  }

 private:
  struct Held {
    uint32_t sequence;
    std::vector<char> bytes;
  };

  uint32_t last_ = 0;
  std::forward_list<Held> held_;  // The lowest number first.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_REORDER_BUFFER_H_
