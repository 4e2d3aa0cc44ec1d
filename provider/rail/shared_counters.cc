#include "provider/rail/shared_counters.h"

#include <algorithm>
#include <atomic>

namespace xrcm::ofi {

void SharedCounters::AddTo(Rails& rails) {
  std::unique_ptr<xrcm_counters, void (*)(xrcm_counters*)> values(nullptr, xrcm_destroy_counters);
  if (xrcm_counters* made = nullptr; xrcm_create_counters(&made) == 0) values.reset(made);
  if (!values) return;
  std::unique_ptr<SharedCounters> counters(new SharedCounters(*values));
  std::ignore = values.release();
  for (const std::unique_ptr<Rail>& rail : rails.fabric) counters->rails_.push_back(rail.get());
  counters->KeepShared();
  rails.counters = std::move(counters);
}

void SharedCounters::KeepShared() {
  // One of libxrcm's threads clears this when the rail's domain is lost.
  if (std::atomic_ref(values_.client_id).load() != 0) return;
  if (std::ranges::none_of(rails_, [this](Rail* rail) { return rail->ShareCounters(values_); })) {
    rails_.clear();
  }
}

}  // namespace xrcm::ofi
