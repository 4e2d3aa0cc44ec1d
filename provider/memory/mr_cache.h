// Registers the buffers of large messages, and keeps the latest registrations until MemoryWatch
// reports that their pages have changed. Each endpoint has one, used under the domain's lock.

#ifndef PROVIDER_MEMORY_MR_CACHE_H_
#define PROVIDER_MEMORY_MR_CACHE_H_

#include <list>

#include "provider/memory/memory_watch.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

class MrCache {
 public:
  // With either at 0, nothing is kept and the process needs no MemoryWatch.
  struct Limits {
    size_t regions = 0;
    size_t bytes = 0;
    size_t piece = SIZE_MAX;
  };

  MrCache(MemoryDevice& device, Limits limits) : device_(device), limits_(limits) {}
  MrCache(const MrCache&) = delete;
  MrCache& operator=(const MrCache&) = delete;
  ~MrCache() { EvictAll(); }

  // How long the caller may keep a region. A send's match may never come.
  enum class Hold { kUntilMatched, kForTransfer };

  // Null if the range cannot be pinned just now. That is no error: the caller copies instead.
  Region TryRegister(PageRange range, Access access, Hold hold);
  // The most that one registration should cover.
  size_t largest_piece() const { return limits_.piece; }
  // Deregisters it now, whoever else holds it.
  void Revoke(const Region& region);

  // Evicts the regions whose pages the application has freed or replaced.
  void EvictStale() {
    if (watch_ != nullptr) EvictChangedRanges();
  }

 private:
  struct Entry {
    PageRange range;
    Access access;
    Region region;
  };
  using Entries = std::list<Entry>;

  Region FindRegion(PageRange range, Access access);
  Region CreateRegion(PageRange range, Access access);
  void Insert(const Entry& entry);
  Entries::iterator Evict(Entries::iterator entry);
  [[gnu::noinline]] void EvictChangedRanges();
  void EvictAll();

  MemoryDevice& device_;
  const Limits limits_;
  MemoryWatch* watch_ = nullptr;  // From the first large message on.
  MemoryWatch::Cursor cursor_;
  Entries entries_;  // The most recently used first.
  size_t cached_bytes_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_MR_CACHE_H_
