#include "provider/memory/mr_cache.h"

#include <algorithm>

namespace xrcm::ofi {

Region MrCache::TryRegister(PageRange range, Access access, Hold) {
  if (watch_ == nullptr && limits_.regions != 0 && limits_.bytes != 0) watch_ = MemoryWatch::Get();
  const bool trust_cache = watch_ != nullptr && watch_->IsUpToDate();
  EvictStale();
  const Region cached = trust_cache ? FindRegion(range, access) : nullptr;
  return cached ? cached : CreateRegion(range, access);
}

Region MrCache::FindRegion(PageRange range, Access access) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.access == access && entry.range.Covers(range);
  });
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return found->region;
}

Region MrCache::CreateRegion(PageRange range, Access access) {
  Region region = device_.RegisterMemory(range, access);
  if (!region && errno == ENOMEM && !entries_.empty()) {
    EvictAll();
    region = device_.RegisterMemory(range, access);
  }
  if (region) Insert({range, access, region});
  return region;
}

void MrCache::Insert(const Entry& entry) {
  if (watch_ == nullptr || entry.range.size() > limits_.bytes) return;
  while (entries_.size() >= limits_.regions || cached_bytes_ + entry.range.size() > limits_.bytes) {
    Evict(std::prev(entries_.end()));
  }
  // An eviction counts as a change of its pages. Read those changes now, or they would later evict
  // a new entry that overlaps them.
  EvictStale();
  if (!watch_->Watch(entry.range)) return;
  entries_.push_front(entry);
  cached_bytes_ += entry.range.size();
}

void MrCache::Revoke(const Region& region) {
  region->Revoke();
  const auto entry = std::ranges::find(entries_, region, &Entry::region);
  if (entry != entries_.end()) Evict(entry);
}

void MrCache::EvictChangedRanges() {
  while (const std::optional<PageRange> changed = watch_->NextChange(cursor_)) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->range.Overlaps(*changed) ? Evict(entry) : std::next(entry);
    }
  }
}

MrCache::Entries::iterator MrCache::Evict(Entries::iterator entry) {
  watch_->Unwatch(entry->range);
  cached_bytes_ -= entry->range.size();
  return entries_.erase(entry);
}

void MrCache::EvictAll() {
  while (!entries_.empty()) Evict(entries_.begin());
}

}  // namespace xrcm::ofi
