#include "daemon/core/tables/quarantine.h"

#include <algorithm>

#include "daemon/core/records.pb.h"

namespace xrcm::daemon {

bool Quarantine::Contains(uint32_t srqn) const {
  return std::ranges::any_of(srqns_, [&](const auto& entry) { return entry.second == srqn; });
}

void Quarantine::Add(uint64_t withdrawal, uint32_t srqn) {
  srqns_[withdrawal] = srqn;
  records::Quarantine record;
  record.set_srqn(srqn);
  env_.PutRow({domain_, RowKind::kQuarantine, withdrawal}, record);
}

void Quarantine::ReleaseThrough(uint64_t withdrawal) {
  while (!srqns_.empty() && srqns_.begin()->first <= withdrawal) {
    env_.EraseRow({domain_, RowKind::kQuarantine, srqns_.begin()->first});
    srqns_.erase(srqns_.begin());
  }
}

bool Quarantine::Restore(const Row& row, uint64_t last_withdrawal) {
  records::Quarantine record;
  if (!record.ParseFromString(row.body) || row.key.id > last_withdrawal) return false;
  srqns_[row.key.id] = record.srqn();
  return true;
}

}  // namespace xrcm::daemon
