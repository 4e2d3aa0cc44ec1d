// The operations that are known to wait, by age, and the one of them that the daemon is shown. The
// Messenger owns it, and uses it under the domain's lock.
//
// The start of an operation records nothing, not even the time. Now and then a *survey* looks for
// operations that are still open, and adds them here. So an age counts from the first survey that
// found the operation, and one that ends before any has costs a single test.

#ifndef PROVIDER_PROTOCOL_WAIT_LIST_H_
#define PROVIDER_PROTOCOL_WAIT_LIST_H_

#include "provider/common/counters.h"
#include "provider/common/list.h"

namespace xrcm::ofi {

class WaitList;

// A peer, as its daemon knows it.
struct PeerName {
  const xrcm_traffic* node = nullptr;  // Null for any peer.
  uint32_t rank = 0;
};

// Each operation that can wait has one.
class WaitEntry {
 public:
  bool listed() const { return list_ != nullptr; }
  // Call it when the operation stops waiting.
  void End() {
    if (listed()) [[unlikely]]
      Withdraw();
  }

 private:
  friend class WaitList;

  [[gnu::cold, gnu::noinline]] void Withdraw();

  WaitList* list_ = nullptr;
  Link<WaitEntry> link_;
  xrcm_operation operation_ = XRCM_OPERATION_NONE;
  PeerName peer_;
  uint64_t bytes_ = 0;
  uint64_t since_ns_ = 0;
};

class WaitList {
 public:
  explicit WaitList(Counters& counters) : counters_(counters) {}

  void BeginSurvey(uint64_t now_ns) { survey_ns_ = now_ns; }
  // It ignores an entry that is listed already.
  void Add(WaitEntry& entry, xrcm_operation operation, PeerName peer, uint64_t bytes);
  void Remove(WaitEntry& entry);

 private:
  using Entries = List<WaitEntry, &WaitEntry::link_>;

  Entries& ListFor(const WaitEntry& entry) {
    return entry.peer_.node != nullptr ? for_one_peer_ : for_any_peer_;
  }
  // Programs keep a receive from any source posted for their whole run, which would hide the
  // operation that holds them up. So such a receive is shown only if nothing else waits.
  const WaitEntry* oldest() const {
    return !for_one_peer_.empty() ? for_one_peer_.front() : for_any_peer_.front();
  }
  void PublishOldest();

  Counters& counters_;
  Entries for_one_peer_, for_any_peer_;
  uint64_t survey_ns_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_WAIT_LIST_H_
