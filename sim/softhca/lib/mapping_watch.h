// Notices when registered pages leave the process's address space. Any thread may use it.
//
// An adapter keeps to the pages that were pinned, whatever is mapped at their address later.
// softhca reaches memory by address, so it marks such a range as lost in the region's record, and
// every later access to it fails. memory_calls.cc reports the calls that drop pages.

#ifndef SIM_SOFTHCA_LIB_MAPPING_WATCH_H_
#define SIM_SOFTHCA_LIB_MAPPING_WATCH_H_

#include <cstdint>
#include <map>

#include "sim/softhca/common/layout.h"

namespace softhca {

class RemoteMemory;

// Addresses from `begin` up to `end`.
struct AddressRange {
  bool empty() const { return begin >= end; }
  AddressRange WholePages() const;

  uintptr_t begin = 0;
  uintptr_t end = 0;
};

// Watches one memory region for as long as it lives.
class MappingWatch {
  class Table;

 public:
  // Held while a stored request checks its own keys and then uses its buffers. The program cannot
  // tell when that is, so a call that unmaps or deregisters memory waits for it.
  class LocalCopy {
   public:
    LocalCopy();
    LocalCopy(const LocalCopy&) = delete;
    ~LocalCopy();

   private:
    Table* const table_;
  };
  static void AwaitLocalCopies();

  MappingWatch(MrRecord& record, RemoteMemory& copies, bool shared);
  MappingWatch(const MappingWatch&) = delete;
  ~MappingWatch();

  // False until the process registers memory. Then the calls below have nothing to do.
  static bool Active();
  // Counts registrations. A report that is made after its call takes the count from before it, so
  // that it cannot hit a region that another thread has registered at that address meanwhile.
  static uint64_t Registrations();

  // The range is being unmapped, or mapped anew.
  static void Unmapped(AddressRange range, uint64_t registrations = UINT64_MAX);
  // Its private pages are being discarded. A shared mapping will find the same pages again.
  static void Discarded(AddressRange range);

  // malloc makes its system calls out of our sight, and may drop a free block's pages in any later
  // call. So a registered block is noted when it is freed, and its pages are checked after each.
  static void Freed(AddressRange block);
  static void CheckFreed();
  // For a call that may have dropped pages anywhere.
  static void CheckAll();

 private:
  void Lose(AddressRange range);
  void LoseAbsentPages(AddressRange range);
  bool IsAbsent(uintptr_t page) const;

  MrRecord& record_;
  RemoteMemory& copies_;
  const AddressRange pages_;
  const bool shared_;
  // The Table's lock guards the rest.
  uint64_t number_ = 0;
  AddressRange freed_;
  std::multimap<uintptr_t, MappingWatch*>::iterator entry_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_MAPPING_WATCH_H_
