// Puts the packets of one peer back in order, and drops repeats. Its channel owns it.
//
// A gap in the sequence numbers has one of two causes. The missing packet may be on its way through
// another adapter; or its sender has given it up, and says so. What follows a gap is held until the
// one or the other arrives.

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
  uint32_t last_passed_on() const { return last_; }

  bool has_gap() const { return !held_.empty(); }

  // Keeps a copy of a packet that is behind a gap.
  void Hold(uint32_t sequence, Bytes packet) {
    Insert({sequence, sequence, {packet.begin(), packet.end()}});
  }
  // The sender has given these numbers up. Call Release afterwards.
  void Skip(uint32_t first, uint32_t last) { Insert({first, last, {}}); }
  // The sender knows that this one was delivered, so there is a gap until it is passed on. An
  // empty range just behind it keeps that gap open.
  void Expect(uint32_t sequence) {
    if (DistanceTo(sequence) > 0) Insert({sequence + 1, sequence, {}});
  }

  // Calls `deliver` with the held packets that are due.
  template <typename Deliver>
  void Release(const Deliver& deliver) {
    for (; !held_.empty() && DistanceTo(held_.front().first) <= 1; held_.pop_front()) {
      const Held& next = held_.front();
      if (DistanceTo(next.last) <= 0) continue;
      AdvanceTo(next.last);
      if (!next.bytes.empty()) deliver(Bytes(next.bytes));
    }
  }

 private:
  // A packet, or without bytes a range to skip, which may be empty. A repeat is dropped when its
  // turn comes.
  struct Held {
    uint32_t first;
    uint32_t last;
    std::vector<char> bytes;
  };

  void Insert(Held entry) {
    auto before = held_.before_begin();
    for (auto next = held_.begin();
         next != held_.end() && DistanceTo(next->first) <= DistanceTo(entry.first); ++next) {
      before = next;
    }
    held_.insert_after(before, std::move(entry));
  }

  uint32_t last_ = 0;
  std::forward_list<Held> held_;  // The lowest number first.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_REORDER_BUFFER_H_
