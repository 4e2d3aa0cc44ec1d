#include "provider/registrar.h"

#include "provider/provider.h"

namespace xrcm::ofi {

Failure Registrar::Register(const Buffers& buffers, int access, Regions& out) {
  if (watch_ == nullptr && settings().cached_registrations != 0) watch_ = MemoryWatch::Get();
  const bool trust_kept = watch_ != nullptr && watch_->Settled();
  DropStale();
  Region* region = out.data();
  for (const iovec& segment : buffers.segments()) {
    const PageRange range = PageRange::Around(segment.iov_base, segment.iov_len);
    *region = trust_kept ? Find(range, access) : nullptr;
    if (!*region) *region = Create(range, access);
    if (!*region++) {
      const int code = errno;
      out = {};
      return FromErrno(code,
                       "cannot register a buffer of " + std::to_string(segment.iov_len) + " bytes");
    }
  }
  return {};
}

Region Registrar::Find(PageRange range, int access) {
  const auto entry = std::ranges::find_if(
      kept_, [&](const Entry& kept) { return kept.access == access && kept.range.Covers(range); });
  if (entry == kept_.end()) return nullptr;
  kept_.splice(kept_.begin(), kept_, entry);
  return entry->region;
}

Region Registrar::Create(PageRange range, int access) {
  const auto pin = [&] {
    return ibv_reg_mr(pd_, reinterpret_cast<void*>(range.begin), range.size(), access);
  };
  ibv_mr* mr = pin();
  if (mr == nullptr && errno == ENOMEM && !kept_.empty()) {
    DropAll();
    mr = pin();
  }
  if (mr == nullptr) return nullptr;
  Region region(mr, ibv_dereg_mr);
  Keep({range, access, region});
  return region;
}

void Registrar::Keep(const Entry& entry) {
  const Settings& limits = settings();
  if (watch_ == nullptr || entry.range.size() > limits.cached_bytes) return;
  while (kept_.size() >= limits.cached_registrations ||
         kept_bytes_ + entry.range.size() > limits.cached_bytes) {
    Drop(std::prev(kept_.end()));
  }
  DropStale();  // Else what was just dropped could take the new entry with it.
  if (!watch_->Watch(entry.range)) return;
  kept_.push_front(entry);
  kept_bytes_ += entry.range.size();
}

void Registrar::Revoke(const Regions& regions) {
  for (const Region& region : regions) {
    const auto entry = std::ranges::find(kept_, region, &Entry::region);
    if (entry != kept_.end()) Drop(entry);
  }
}

void Registrar::DropStale() {
  if (watch_ == nullptr) return;
  while (const std::optional<PageRange> changed = watch_->NextChange(cursor_)) {
    for (auto entry = kept_.begin(); entry != kept_.end();) {
      entry = entry->range.Overlaps(*changed) ? Drop(entry) : std::next(entry);
    }
  }
}

Registrar::Entries::iterator Registrar::Drop(Entries::iterator entry) {
  watch_->Unwatch(entry->range);
  kept_bytes_ -= entry->range.size();
  return kept_.erase(entry);
}

void Registrar::DropAll() {
  while (!kept_.empty()) Drop(kept_.begin());
}

}  // namespace xrcm::ofi
