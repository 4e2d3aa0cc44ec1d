// Where an endpoint keeps the counters that its node's daemon shows. <xrcm/counters.h> explains the
// values. This base class keeps them for nobody, which is what an endpoint over fake rails gets.
// The endpoint's Rails own it. Used under the domain's lock.

#ifndef PROVIDER_COMMON_COUNTERS_H_
#define PROVIDER_COMMON_COUNTERS_H_

#include <xrcm/counters.h>

#include <chrono>

#include "provider/common/address.h"

namespace xrcm::ofi {

class Counters {
 public:
  virtual ~Counters() = default;

  // These two last as long as this object, so the data path adds to them directly.
  virtual xrcm_traffic& TrafficWithNodeOf(const Address& /*peer*/) { return unread_traffic_; }
  virtual uint64_t& unexpected_bytes() { return unread_bytes_; }

  virtual void SetPinnedBytes(uint64_t /*bytes*/) {}
  virtual void SetLastPoll(uint64_t /*monotonic_ns*/) {}
  // Null if no operation waits.
  virtual void SetOldestWait(const xrcm_wait* /*wait*/) {}
  // The daemon sees the counters through one of the rails. If that was lost, this takes another.
  virtual void KeepShared() {}

 private:
  xrcm_traffic unread_traffic_ = {};
  uint64_t unread_bytes_ = 0;
};

// A time as the counters hold it.
inline uint64_t MonotonicNanoseconds(std::chrono::steady_clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_COUNTERS_H_
