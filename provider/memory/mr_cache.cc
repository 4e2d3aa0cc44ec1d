#include "provider/memory/mr_cache.h"

#include <cerrno>
#include <utility>

namespace xrcm::ofi {

// A region of the device, with its claim on the budget.
struct MrCache::Registration final : RegionKeys {
  Registration(PageRange pages, Access allowed, PinBudget::Claim granted, Region registered)
      : RegionKeys(*registered),
        range(pages),
        access(allowed),
        claim(std::move(granted)),
        region(std::move(registered)) {}

  void Revoke() override {
    region->Revoke();
    claim = {};
  }

  const PageRange range;
  const Access access;
  PinBudget::Claim claim;
  const Region region;
  // What HoldUntilMatched gave out. Sends from one buffer share it, so that it counts once.
  std::weak_ptr<RegionKeys> unmatched;
};

MrCache::MrCache(MemoryDevice& device, Limits limits, PinBudget& budget)
    : device_(device), limits_(limits), budget_(budget) {
  budget_.AddCache(*this);
}

Region MrCache::TryRegister(PageRange range, Access access, Hold hold) {
  if (watch_ == nullptr && limits_.regions != 0 && limits_.bytes != 0) watch_ = MemoryWatch::Get();
  const bool trust_cache = watch_ != nullptr && watch_->IsUpToDate();
  EvictStale();
  const bool needs_share = hold == Hold::kUntilMatched && budget_.limit() != PinBudget::kNoLimit;
  std::shared_ptr<Registration> registration = trust_cache ? FindCached(range, access) : nullptr;
  if (!registration) {
    // Do not evict and register for a region that would then be refused.
    if (needs_share && !budget_.TryClaim(PinBudget::Use::kUnmatchedMessages, range.size())) {
      return nullptr;
    }
    registration = Register(range, access);
  }
  return registration && needs_share ? HoldUntilMatched(registration) : registration;
}

Region MrCache::TryExpose(PageRange bytes, Access access, uint64_t remote_offset) {
  const PageRange pages = PageRange::Around(reinterpret_cast<void*>(bytes.begin), bytes.size());
  PinBudget::Claim claim = budget_.TryClaim(PinBudget::Use::kExposed, pages.size());
  if (!claim) {
    budget_.NoteSlowdown(pages.size());
    return nullptr;
  }
  Region region = device_.ExposeMemory(bytes, access, remote_offset);
  if (!region) return nullptr;
  return std::make_shared<Registration>(pages, access, std::move(claim), std::move(region));
}

std::shared_ptr<MrCache::Registration> MrCache::FindCached(PageRange range, Access access) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) {
    return entry->access == access && entry->range.Covers(range);
  });
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return *found;
}

std::shared_ptr<MrCache::Registration> MrCache::Register(PageRange range, Access access) {
  PinBudget::Claim claim = budget_.TryClaim(PinBudget::Use::kMessages, range.size());
  Region region = claim ? budget_.RegisterClaimed(device_, range, access) : nullptr;
  if (!region) {
    // Any other errno is for memory that Linux never pins, where a higher limit would not help.
    if (!claim || errno == ENOMEM) budget_.NoteSlowdown(range.size());
    return nullptr;
  }
  auto made = std::make_shared<Registration>(range, access, std::move(claim), std::move(region));
  Insert(made);
  return made;
}

void MrCache::Insert(const std::shared_ptr<Registration>& registration) {
  const size_t size = registration->range.size();
  if (watch_ == nullptr || size > limits_.bytes || !watch_->Watch(registration->range)) return;
  const std::lock_guard lock(mutex_);
  while (entries_.size() >= limits_.regions || cached_bytes_ + size > limits_.bytes) {
    Evict(std::prev(entries_.end()));
  }
  entries_.push_front(registration);
  cached_bytes_ += size;
}

// The result points to the registration, and owns the claim as well.
Region MrCache::HoldUntilMatched(const std::shared_ptr<Registration>& registration) {
  if (Region shared = registration->unmatched.lock()) return shared;
  PinBudget::Claim claim =
      budget_.TryClaim(PinBudget::Use::kUnmatchedMessages, registration->range.size());
  if (!claim) return nullptr;
  Region held(std::make_shared<std::pair<Region, PinBudget::Claim>>(registration, std::move(claim)),
              registration.get());
  registration->unmatched = held;
  return held;
}

void MrCache::Revoke(const Region& region) {
  const std::lock_guard lock(mutex_);
  const auto entry =
      std::ranges::find_if(entries_, [&](const auto& each) { return each == region; });
  if (entry != entries_.end()) Evict(entry);
  region->Revoke();
}

// Nobody can take a reference to an entry without the mutex, so one that has none stays idle.
size_t MrCache::EvictIdle(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const size_t before = cached_bytes_;
  for (auto entry = entries_.end(); entry != entries_.begin() && before - cached_bytes_ < bytes;) {
    if ((--entry)->use_count() == 1) entry = Evict(entry);
  }
  return before - cached_bytes_;
}

void MrCache::EvictChangedRanges() {
  const std::lock_guard lock(mutex_);
  while (const std::optional<PageRange> changed = watch_->NextChange(cursor_)) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = (*entry)->range.Overlaps(*changed) ? Evict(entry) : std::next(entry);
    }
  }
}

MrCache::Entries::iterator MrCache::Evict(Entries::iterator entry) {
  cached_bytes_ -= (*entry)->range.size();
  return entries_.erase(entry);
}

}  // namespace xrcm::ofi
