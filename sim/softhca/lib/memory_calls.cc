// Stands in front of the C library's calls that can take pages out of the address space, and tells
// MappingWatch. userfaultfd would see more, but a range can have only one, and programs need it.

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <cstdlib>

#include "sim/softhca/lib/mapping_watch.h"

extern "C" void* __curbrk;  // The end of the main heap.
extern "C" void __libc_free(void* block) noexcept;

namespace softhca {
namespace {

// The C library's own function. A local static would do, but its guard makes system calls itself.
template <auto kOurs>
decltype(kOurs) Real(const char* name) {
  static constinit std::atomic<void*> real = nullptr;
  if (real.load(std::memory_order_relaxed) == nullptr) real = dlsym(RTLD_NEXT, name);
  return reinterpret_cast<decltype(kOurs)>(real.load(std::memory_order_relaxed));
}

uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

AddressRange Pages(uintptr_t start, size_t length) {
  // Linux refuses such a call.
  if (start % getpagesize() != 0) return {};
  return AddressRange{start, start + length}.WholePages();
}

AddressRange PagesOfBlock(void* block) {
  return AddressRange{Address(block), Address(block) + malloc_usable_size(block)}.WholePages();
}

using Arguments = std::array<uintptr_t, 6>;

// Where the arguments tell which pages will go, they are reported first. Then no copy can be under
// way when other pages come.
void BeforeSystemCall(long number, const Arguments& arguments) {
  const AddressRange named = Pages(arguments[0], arguments[1]);
  if (number == SYS_munmap) {
    MappingWatch::Unmapped(named);
  } else if (number == SYS_mmap) {
    if (const uintptr_t flags = arguments[3]; flags & MAP_FIXED) MappingWatch::Unmapped(named);
  } else if (number == SYS_madvise) {
    const uintptr_t advice = arguments[2];
    if (advice == MADV_REMOVE) MappingWatch::Unmapped(named);
    if (advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED) MappingWatch::Discarded(named);
  } else if (number == SYS_mremap) {
    const uintptr_t new_length = arguments[2], flags = arguments[3], target = arguments[4];
    if (flags & MREMAP_FIXED) MappingWatch::Unmapped(Pages(target, new_length));
  } else if (number == SYS_shmat) {
    const uintptr_t id = arguments[0], target = arguments[1], flags = arguments[2];
    shmid_ds segment;
    if ((flags & SHM_REMAP) != 0 && shmctl(static_cast<int>(id), IPC_STAT, &segment) == 0) {
      MappingWatch::Unmapped(Pages(target, segment.shm_segsz));
    }
  }
}

// glibc unmaps a large block when it is freed, and marks such a block in the word before it.
[[gnu::no_sanitize_address]] bool HasOwnMapping(const void* block) {
  constexpr size_t kIsMmapped = 2;
  return block != nullptr && (static_cast<const size_t*>(block)[-1] & kIsMmapped) != 0;
}

template <typename Call>
auto SystemCall(long number, const Arguments& arguments, const Call& call) {
  if (!MappingWatch::Active()) return call();
  BeforeSystemCall(number, arguments);
  const uint64_t registrations = MappingWatch::Registrations();
  const auto result = call();
  const auto value = (uintptr_t)result;  // A pointer or an integer.
  if (value == UINTPTR_MAX) return result;
  if (number == SYS_mremap) {
    AddressRange old = Pages(arguments[0], arguments[1]);
    if (value == old.begin) old.begin = Pages(value, arguments[2]).end;
    MappingWatch::Unmapped(old, registrations);
  } else if (number == SYS_shmdt || number == SYS_brk) {
    MappingWatch::CheckAll();
  }
  return result;
}

// Reports what a call has cut off the main heap, at the end of its scope.
class HeapWatch {
 public:
  ~HeapWatch() {
    if (const uintptr_t now = Address(__curbrk); now < end_) {
      MappingWatch::Unmapped({Pages(0, now).end, Pages(0, end_).end}, registrations_);
    }
  }

  // False also for the few blocks that were allocated before this library was initialised.
  bool Holds(const void* block) const { return Address(block) >= start_ && Address(block) < end_; }

 private:
  static inline const uintptr_t start_ = Address(sbrk(0));
  const uint64_t registrations_ = MappingWatch::Registrations();
  const uintptr_t end_ = Address(__curbrk);
};

// The same for a call that frees a block, which may be in another heap or have a mapping of its
// own.
class FreeWatch {
 public:
  explicit FreeWatch(void* block) : outside_main_heap_(block != nullptr && !heap_.Holds(block)) {
    if (outside_main_heap_) MappingWatch::Freed(PagesOfBlock(block));
  }
  ~FreeWatch() {
    if (outside_main_heap_) MappingWatch::CheckFreed();
  }

 private:
  const HeapWatch heap_;
  const bool outside_main_heap_;
};

}  // namespace

extern "C" {

void free(void* block) noexcept {
  // dlsym frees the message of an earlier error, and that call must not look `free` up again.
  [[gnu::tls_model("initial-exec")]] static thread_local volatile bool looking_up = false;
  if (looking_up) return;
  looking_up = true;
  const auto real = Real<free>("free");
  looking_up = false;
  if (!MappingWatch::Active()) return real(block);
  if (real == __libc_free && HasOwnMapping(block)) {
    MappingWatch::Unmapped(PagesOfBlock(block));
    return real(block);
  }
  const FreeWatch watch(block);
  real(block);
}

void* realloc(void* block, size_t size) noexcept {
  const auto real = Real<realloc>("realloc");
  if (!MappingWatch::Active()) return real(block, size);
  const FreeWatch watch(block);
  return real(block, size);
}

int malloc_trim(size_t keep) noexcept {
  const int trimmed = Real<malloc_trim>("malloc_trim")(keep);
  if (trimmed != 0) MappingWatch::CheckAll();
  return trimmed;
}

int brk(void* end) noexcept {
  const HeapWatch watch;
  return Real<brk>("brk")(end);
}

void* sbrk(intptr_t increment) noexcept {
  const HeapWatch watch;
  return Real<sbrk>("sbrk")(increment);
}

int munmap(void* start, size_t length) noexcept {
  return SystemCall(SYS_munmap, {Address(start), length},
                    [&] { return Real<munmap>("munmap")(start, length); });
}

void* mmap(void* start, size_t length, int rights, int flags, int fd, off_t offset) noexcept {
  return SystemCall(SYS_mmap, {Address(start), length, 0, static_cast<uintptr_t>(flags)},
                    [&] { return Real<mmap>("mmap")(start, length, rights, flags, fd, offset); });
}

[[gnu::alias("mmap")]] void* mmap64(void*, size_t, int, int, int, off64_t) noexcept;

void* mremap(void* start, size_t length, size_t new_length, int flags, ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* target = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return SystemCall(
      SYS_mremap,
      {Address(start), length, new_length, static_cast<uintptr_t>(flags), Address(target)},
      [&] { return Real<mremap>("mremap")(start, length, new_length, flags, target); });
}

int madvise(void* start, size_t length, int advice) noexcept {
  return SystemCall(SYS_madvise, {Address(start), length, static_cast<uintptr_t>(advice)},
                    [&] { return Real<madvise>("madvise")(start, length, advice); });
}

void* shmat(int id, const void* start, int flags) noexcept {
  return SystemCall(SYS_shmat,
                    {static_cast<uintptr_t>(id), Address(start), static_cast<uintptr_t>(flags)},
                    [&] { return Real<shmat>("shmat")(id, start, flags); });
}

int shmdt(const void* start) noexcept {
  return SystemCall(SYS_shmdt, {}, [&] { return Real<shmdt>("shmdt")(start); });
}

// Open MPI and UCX patch the functions above, and then make their system calls through this one.
// Like the real one it reads six arguments, however many it was given.
[[gnu::no_sanitize_address]] long syscall(long number, ...) noexcept {
  Arguments all;
  va_list rest;
  va_start(rest, number);
  for (uintptr_t& argument : all) argument = va_arg(rest, uintptr_t);
  va_end(rest);
  return SystemCall(number, all, [&] {
    return Real<syscall>("syscall")(number, all[0], all[1], all[2], all[3], all[4], all[5]);
  });
}

}  // extern "C"
}  // namespace softhca
