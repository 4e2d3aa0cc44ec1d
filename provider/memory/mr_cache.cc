#include "provider/memory/mr_cache.h"

#include <bit>
#include <cerrno>
#include <utility>

namespace xrcm::ofi {

// The same pages on one or more devices, with their claim on the budget.
struct MrCache::Registration final : RegionKeys {
  Registration(PageRange pages, Access allowed, size_t pinned_bytes, PinBudget::Claim granted)
      : range(pages), access(allowed), pinned(pinned_bytes), claim(std::move(granted)) {}

  void Add(RailId rail, Region region) {
    lkeys.Set(rail, region->lkeys.On(rail).value_or(0));
    rkeys.Set(rail, region->rkeys.On(rail).value_or(0));
    regions[rail.index] = std::move(region);
  }
  void Revoke() override {
    for (const Region& region : regions) {
      if (region) region->Revoke();
    }
    claim = {};
  }

  const PageRange range;
  const Access access;
  const size_t pinned;
  PinBudget::Claim claim;
  Region regions[kMaxRails];
  // What HoldUntilMatched gave out. Sends from one buffer share it, so that it counts once.
  std::weak_ptr<RegionKeys> unmatched;
};

MrCache::MrCache(std::vector<MemoryDevice*> devices, Limits limits, PinBudget& budget)
    : devices_(std::move(devices)), limits_(limits), budget_(budget) {
  budget_.AddCache(*this);
}

RailSet MrCache::OpenRailsAmong(RailSet rails) const {
  RailSet open = 0;
  for (const MemoryDevice* const device : devices_) {
    if (const RailId rail = device->rail_id(); rail.generation != 0) open |= SetOf(rail);
  }
  return open & rails;
}

size_t MrCache::largest_piece(RailSet rails) const {
  const int count = std::max(std::popcount(OpenRailsAmong(rails)), 1);
  return std::min(limits_.piece, budget_.largest_piece(count));
}

bool MrCache::IsWatchCurrent() {
  if (watch_ == nullptr && limits_.regions != 0 && limits_.bytes != 0) watch_ = MemoryWatch::Get();
  return watch_ != nullptr && watch_->IsUpToDate();
}

Region MrCache::TryRegister(PageRange range, Access access, Hold hold, RailSet rails) {
  return FindOrRegister(range, access, hold, rails, IsWatchCurrent());
}

Region MrCache::TryRegisterForReceive(PageRange range, RailSet rails) {
  if (!current_for_receives_) current_for_receives_ = IsWatchCurrent();
  return FindOrRegister(range, Access::kLocalWrite, Hold::kForTransfer, rails,
                        current_for_receives_);
}

Region MrCache::FindOrRegister(PageRange range, Access access, Hold hold, RailSet rails,
                               bool trust_cache) {
  rails = OpenRailsAmong(rails);
  if (rails == 0) return nullptr;
  EvictStale();
  const bool needs_share = hold == Hold::kUntilMatched && budget_.limit() != PinBudget::kNoLimit;
  std::shared_ptr<Registration> registration =
      trust_cache ? FindCached(range, access, rails) : nullptr;
  if (!registration) {
    // Do not evict and register for a region that would then be refused.
    const size_t pinned = range.size() * std::popcount(rails);
    if (needs_share && !budget_.TryClaim(PinBudget::Use::kUnmatchedMessages, pinned))
      return nullptr;
    registration = Register(range, access, rails);
  }
  return registration && needs_share ? HoldUntilMatched(registration) : registration;
}

Region MrCache::TryExpose(PageRange bytes, Access access, uint64_t remote_offset) {
  return ClaimAndRegister(PinBudget::Use::kExposed, bytes, access, OpenRailsAmong(kAllRails),
                          remote_offset);
}

std::shared_ptr<MrCache::Registration> MrCache::FindCached(PageRange range, Access access,
                                                           RailSet rails) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) {
    return entry->access == access && entry->range.Covers(range) &&
           std::ranges::all_of(devices_, [&](const MemoryDevice* device) {
             const RailId rail = device->rail_id();
             return (rails & SetOf(rail)) == 0 || entry->lkeys.On(rail);
           });
  });
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return *found;
}

// A device may give a revoked key to the next registration, even one of the same buffer. So each
// revocation moves the addresses by which peers know later regions, and a late read misses them.
std::shared_ptr<MrCache::Registration> MrCache::Register(PageRange range, Access access,
                                                         RailSet rails) {
  const uint64_t remote_offset = AllowsRemoteRead(access) ? uint64_t{revocations_} << 48 : 0;
  auto made = ClaimAndRegister(PinBudget::Use::kMessages, range, access, rails, remote_offset);
  if (made) Insert(made);
  return made;
}

std::shared_ptr<MrCache::Registration> MrCache::ClaimAndRegister(PinBudget::Use use,
                                                                 PageRange bytes, Access access,
                                                                 RailSet rails,
                                                                 uint64_t remote_offset) {
  const PageRange pages = PageRange::Around(reinterpret_cast<void*>(bytes.begin), bytes.size());
  const size_t pinned = pages.size() * std::popcount(rails);
  PinBudget::Claim claim = budget_.TryClaim(use, pinned);
  if (!claim) {
    budget_.NoteSlowdown(pinned);
    return nullptr;
  }
  auto made = std::make_shared<Registration>(pages, access, pinned, std::move(claim));
  made->remote_offset = remote_offset;
  for (MemoryDevice* const device : devices_) {
    if ((rails & SetOf(device->rail_id())) == 0) continue;
    Region region = budget_.RegisterClaimed(*device, bytes, access, remote_offset);
    if (!region) {
      // Any other errno is for memory that Linux never pins, where a higher limit would not help.
      if (errno == ENOMEM) budget_.NoteSlowdown(pinned);
      return nullptr;
    }
    made->Add(device->rail_id(), std::move(region));
  }
  return made;
}

void MrCache::Insert(const std::shared_ptr<Registration>& registration) {
  const size_t size = registration->pinned;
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
      budget_.TryClaim(PinBudget::Use::kUnmatchedMessages, registration->pinned);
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
  ++revocations_;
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
  cached_bytes_ -= (*entry)->pinned;
  return entries_.erase(entry);
}

}  // namespace xrcm::ofi
