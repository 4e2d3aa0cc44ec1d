// An endpoint's counters in libxrcm's memory, where the daemon reads them. They cover all rails,
// and are shared through the client of one. The endpoint's Rails own it. Used under the domain's
// lock.

#ifndef PROVIDER_RAIL_SHARED_COUNTERS_H_
#define PROVIDER_RAIL_SHARED_COUNTERS_H_

#include <memory>
#include <vector>

#include "provider/common/counters.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

class SharedCounters final : public Counters {
 public:
  // Replaces `rails.counters`. The endpoint works all the same if no daemon can see them.
  static void AddTo(Rails& rails);
  ~SharedCounters() override { xrcm_destroy_counters(&values_); }

  xrcm_traffic& TrafficWithNodeOf(const Address& peer) override {
    return *xrcm_traffic_with(&values_, peer.node_name().c_str());
  }
  uint64_t& unexpected_bytes() override { return values_.unexpected_bytes; }
  void SetPinnedBytes(uint64_t bytes) override { values_.pinned_bytes = bytes; }
  void SetLastPoll(uint64_t monotonic_ns) override { values_.polled_ns = monotonic_ns; }
  void SetOldestWait(const xrcm_wait* wait) override { xrcm_set_wait(&values_, wait); }
  void KeepShared() override;

 private:
  explicit SharedCounters(xrcm_counters& values) : values_(values) {}

  xrcm_counters& values_;
  std::vector<Rail*> rails_;  // Empty once they have all refused.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_SHARED_COUNTERS_H_
