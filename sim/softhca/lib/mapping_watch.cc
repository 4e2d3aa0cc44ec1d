#include "sim/softhca/lib/mapping_watch.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>

#include "sim/softhca/lib/remote_memory.h"
#include "sim/softhca/lib/spin_lock.h"

namespace softhca {
namespace {

constexpr AddressRange kEveryAddress = {0, UINTPTR_MAX};

[[gnu::tls_model("initial-exec")]] thread_local bool t_copying = false;

AddressRange Overlap(AddressRange a, AddressRange b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

AddressRange Hull(AddressRange a, AddressRange b) {
  return a.empty() ? b : AddressRange{std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

}  // namespace

AddressRange AddressRange::WholePages() const {
  const uintptr_t mask = getpagesize() - 1;
  return {begin & ~mask, (end + mask) & ~mask};
}

// The process's regions by address. free() takes its lock, so nothing allocates while holding it.
class MappingWatch::Table {
 public:
  using Entries = std::multimap<uintptr_t, MappingWatch*>;

  // Null until the process registers memory, and so in a forked child.
  static Table* Current() {
    const std::atomic<Table*>* slot = slot_.load(std::memory_order_acquire);
    return slot != nullptr ? slot->load() : nullptr;
  }

  static Table& Create() {
    std::call_once(slot_mapped_, [] {
      // The kernel clears this page in a child before any fork handler can call free().
      void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (page == MAP_FAILED || madvise(page, 1, MADV_WIPEONFORK) != 0) throw std::bad_alloc();
      slot_ = static_cast<std::atomic<Table*>*>(page);
    });
    Table* table = Current();
    if (table != nullptr) return *table;
    auto fresh = std::make_unique<Table>();
    if (!slot_.load()->compare_exchange_strong(table, fresh.get())) return *table;
    fresh->parents_ = newest_.exchange(fresh.get());
    return *fresh.release();
  }

  // Calls `visit` for each region that overlaps the range. It keeps errno, as free() must.
  template <typename Visit>
  static void ForEach(AddressRange range, const Visit& visit) {
    Table* table = Current();
    // A signal handler may call munmap while its thread holds the lock.
    if (table == nullptr || range.empty() || held_by_this_thread_) return;
    const int saved = errno;
    std::unique_lock lock(*table);
    const uint64_t losses = table->losses;
    auto entry = table->entries.lower_bound(range.begin - std::min(range.begin, table->longest));
    for (; entry != table->entries.end() && entry->first < range.end; ++entry) {
      if (entry->second->pages_.end > range.begin) visit(*entry->second);
    }
    const bool lost = table->losses != losses;
    // The copy that this waits for may call free().
    lock.unlock();
    if (lost) AwaitLocalCopies();
    errno = saved;
  }

  void lock() {
    held_by_this_thread_ = true;
    lock_.lock();
  }
  void unlock() {
    lock_.unlock();
    held_by_this_thread_ = false;
  }

  Entries entries;
  uintptr_t longest = 0;
  uint64_t losses = 0;
  std::atomic<uint32_t> local_copies = 0;
  std::atomic<uint64_t> registrations = 0;
  std::atomic<uint32_t> with_freed_blocks = 0;

 private:
  static inline std::atomic<std::atomic<Table*>*> slot_ = nullptr;
  static inline std::once_flag slot_mapped_;
  // Leak checkers do not look into the slot's page, so every table is also reachable from here.
  static inline std::atomic<Table*> newest_ = nullptr;
  Table* parents_ = nullptr;
  [[gnu::tls_model("initial-exec")]] static inline thread_local bool held_by_this_thread_ = false;
  SpinLock lock_;
};

MappingWatch::MappingWatch(MrRecord& record, RemoteMemory& copies, bool shared)
    : record_(record),
      copies_(copies),
      pages_(AddressRange{record.address, record.address + record.length}.WholePages()),
      shared_(shared) {
  Table::Entries allocated = {{pages_.begin, this}};
  Table& table = Table::Create();
  const std::lock_guard lock(table);
  entry_ = table.entries.insert(allocated.extract(allocated.begin()));
  table.longest = std::max(table.longest, pages_.end - pages_.begin);
  number_ = ++table.registrations;
}

MappingWatch::~MappingWatch() {
  Table::Entries::node_type freed_after_the_lock;
  Table& table = *Table::Current();
  const std::lock_guard lock(table);
  freed_after_the_lock = table.entries.extract(entry_);
  if (!freed_.empty()) --table.with_freed_blocks;
}

MappingWatch::LocalCopy::LocalCopy() : table_(Table::Current()) {
  if (table_ != nullptr) ++table_->local_copies;
  t_copying = true;
}

MappingWatch::LocalCopy::~LocalCopy() {
  t_copying = false;
  if (table_ != nullptr) --table_->local_copies;
}

void MappingWatch::AwaitLocalCopies() {
  const Table* table = Table::Current();
  while (table != nullptr && !t_copying && table->local_copies != 0) sched_yield();
}

bool MappingWatch::Active() { return Table::Current() != nullptr; }

uint64_t MappingWatch::Registrations() {
  const Table* table = Table::Current();
  return table != nullptr ? table->registrations.load() : 0;
}

void MappingWatch::Unmapped(AddressRange range, uint64_t registrations) {
  Table::ForEach(range, [&](MappingWatch& region) {
    if (region.number_ <= registrations) region.Lose(range);
  });
}

void MappingWatch::Discarded(AddressRange range) {
  Table::ForEach(range, [&](MappingWatch& region) {
    if (!region.shared_) region.Lose(range);
  });
}

void MappingWatch::Freed(AddressRange block) {
  block = block.WholePages();
  Table::ForEach(block, [&](MappingWatch& region) {
    if (region.freed_.empty()) ++Table::Current()->with_freed_blocks;
    region.freed_ = Hull(region.freed_, Overlap(block, region.pages_));
  });
}

void MappingWatch::CheckFreed() {
  Table* table = Table::Current();
  if (table == nullptr || table->with_freed_blocks == 0) return;
  Table::ForEach(kEveryAddress, [table](MappingWatch& region) {
    // malloc unmaps a whole block, or shrinks a heap from its end, so the last page goes first.
    if (region.freed_.empty() || !region.IsAbsent(region.freed_.end - getpagesize())) return;
    region.LoseAbsentPages(region.freed_);
    region.freed_.end = std::min<uintptr_t>(region.freed_.end, region.record_.lost_begin);
    if (region.freed_.empty()) --table->with_freed_blocks;
  });
}

void MappingWatch::CheckAll() {
  Table::ForEach(kEveryAddress,
                 [](MappingWatch& region) { region.LoseAbsentPages(region.pages_); });
}

// Registering faulted every page in, so a private one that is not resident has been dropped.
bool MappingWatch::IsAbsent(uintptr_t page) const {
  unsigned char resident;
  if (mincore(reinterpret_cast<void*>(page), 1, &resident) != 0) return errno == ENOMEM;
  return !shared_ && (resident & 1) == 0;
}

void MappingWatch::LoseAbsentPages(AddressRange range) {
  const uintptr_t page = getpagesize();
  while (!range.empty() && !IsAbsent(range.begin)) range.begin += page;
  while (!range.empty() && !IsAbsent(range.end - page)) range.end -= page;
  Lose(range);
}

// A record has room for one range, so what lies between two losses is lost too.
void MappingWatch::Lose(AddressRange range) {
  range = Overlap(range, pages_);
  if (range.empty()) return;
  range = Hull({record_.lost_begin, record_.lost_end}, range);
  record_.lost_begin = range.begin;
  record_.lost_end = range.end;
  ++Table::Current()->losses;
  copies_.Revoke(record_.key.load());
}

}  // namespace softhca
