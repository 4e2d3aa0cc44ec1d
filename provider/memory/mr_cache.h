// Registers the buffers of large messages, within the process's PinBudget. It keeps the latest
// registrations until MemoryWatch reports that their pages have changed, or the budget needs the
// room. Each endpoint has one, used under the domain's lock; only the budget evicts without it.
//
// Each rail has keys of its own, and Linux counts a page again for each rail that pins it. So the
// caller says on which rails it needs a region.

#ifndef PROVIDER_MEMORY_MR_CACHE_H_
#define PROVIDER_MEMORY_MR_CACHE_H_

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "provider/memory/memory_watch.h"
#include "provider/memory/pin_budget.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

class MrCache final : private PinBudget::Cache {
 public:
  struct Limits {
    // With either of these at 0, nothing is kept and the process needs no MemoryWatch.
    size_t regions = 0;
    size_t bytes = 0;
    size_t piece = SIZE_MAX;  // A bound on largest_piece, beside the budget's.
  };

  // How long the caller may keep a region. A send's match may never come, so regions that wait for
  // one get only a share of the budget.
  enum class Hold { kUntilMatched, kForTransfer };

  // A device for each rail, in the order of their indexes.
  MrCache(std::vector<MemoryDevice*> devices, Limits limits, PinBudget& budget = PinBudget::Get());
  MrCache(MemoryDevice& device, Limits limits, PinBudget& budget = PinBudget::Get())
      : MrCache(std::vector{&device}, limits, budget) {}
  MrCache(const MrCache&) = delete;
  MrCache& operator=(const MrCache&) = delete;
  ~MrCache() { budget_.RemoveCache(*this); }

  // Null if the range cannot be pinned just now. That is no error: the caller copies instead.
  Region TryRegister(PageRange range, Access access, Hold hold, RailSet rails = kAllRails);
  // The same for the buffer of a receive. The application keeps that mapped from the call that
  // NoteNewReceive announces, so one look at the MemoryWatch serves all that were posted before it.
  Region TryRegisterForReceive(PageRange range, RailSet rails);
  void NoteNewReceive() { current_for_receives_ = false; }
  // MemoryDevice::ExposeMemory on all open rails, within the budget and outside the cache. Null if
  // it cannot be pinned, which is no error either.
  Region TryExpose(PageRange bytes, Access access, uint64_t remote_offset);
  // The most that one registration should cover.
  size_t largest_piece(RailSet rails = kAllRails) const;
  // Deregisters it now, whoever else holds it. No later TryRegister lets a peer reach memory with
  // its keys and its addresses, although devices reuse keys.
  void Revoke(const Region& region);

  // Evicts the regions whose pages the application has freed or replaced.
  void EvictStale() {
    if (watch_ != nullptr && watch_->MayHaveChanges(cursor_)) EvictChangedRanges();
  }

 private:
  struct Registration;
  using Entries = std::list<std::shared_ptr<Registration>>;

  // Whether the watch has heard of every change so far. It takes a system call.
  bool IsWatchCurrent();
  Region FindOrRegister(PageRange range, Access access, Hold hold, RailSet rails, bool trust_cache);
  RailSet OpenRailsAmong(RailSet rails) const;
  std::shared_ptr<Registration> FindCached(PageRange range, Access access, RailSet rails);
  std::shared_ptr<Registration> Register(PageRange range, Access access, RailSet rails);
  // Null if the budget or any of the devices refuses.
  std::shared_ptr<Registration> ClaimAndRegister(PinBudget::Use use, PageRange bytes, Access access,
                                                 RailSet rails, uint64_t remote_offset);
  void Insert(const std::shared_ptr<Registration>& registration);
  Region HoldUntilMatched(const std::shared_ptr<Registration>& registration);

  size_t EvictIdle(size_t bytes) override;
  [[gnu::noinline]] void EvictChangedRanges();
  // With the mutex.
  Entries::iterator Evict(Entries::iterator entry);

  const std::vector<MemoryDevice*> devices_;
  const Limits limits_;
  PinBudget& budget_;
  MemoryWatch* watch_ = nullptr;  // From the first large message on.
  MemoryWatch::Cursor cursor_;
  bool current_for_receives_ = false;
  uint16_t revocations_ = 0;

  std::mutex mutex_;  // Never held during a call of the budget.
  Entries entries_;   // The most recently used first.
  size_t cached_bytes_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_MR_CACHE_H_
