// Bounds the memory that unexpected payloads take. When they near the budget, it throttles each
// peer that adds one, and once most have been received it lets those peers go on. The
// MessageReceiver owns it, and uses it under the domain's lock.

#ifndef PROVIDER_PROTOCOL_UNEXPECTED_BUDGET_H_
#define PROVIDER_PROTOCOL_UNEXPECTED_BUDGET_H_

#include <vector>

#include "provider/protocol/control_sender.h"

namespace xrcm::ofi {

class UnexpectedBudget {
 public:
  // It keeps a copy of the bytes in use in `gauge`.
  UnexpectedBudget(size_t budget, ControlSender& control, uint64_t& gauge)
      : budget_(budget), control_(control), gauge_(gauge) {}

  void Add(Peer& source, size_t bytes) {
    gauge_ = used_ += bytes;
    if (used_ > budget_ / 32) [[unlikely]]
      OnFlood(source);
  }
  void Remove(size_t bytes) {
    gauge_ = used_ -= bytes;
    if (!throttled_.empty() && used_ <= budget_ / 4) [[unlikely]]
      ReleasePeers();
  }

  // Trims the heap once the payloads have reached kFloodBytes and fallen back, or if `freed_many`.
  void ReleaseIdleMemory(bool freed_many) {
    if (freed_many || (flooded_ && used_ <= kFloodBytes / 8)) [[unlikely]]
      TrimHeap();
  }

 private:
  // A trim walks the application's whole heap, which less than this is not worth.
  static constexpr size_t kFloodBytes = 8 << 20;

  void OnFlood(Peer& source);
  void ReleasePeers();
  void TrimHeap();

  const size_t budget_;
  ControlSender& control_;
  uint64_t& gauge_;
  size_t used_ = 0;
  bool flooded_ = false;
  std::vector<Peer*> throttled_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_UNEXPECTED_BUDGET_H_
