#include "sim/softhca/lib/locked_memory.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>

namespace softhca {
namespace {

constinit std::atomic<bool> g_report_no_limit = false;

// Root of a user namespace has the capability too, but Linux asks for it in the first namespace.
bool HasCapIpcLock() {
  constexpr ino_t kInitialUserNamespace = 0xeffffffd;
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
  struct stat users;
  return syscall(SYS_capget, &header, sets) == 0 &&
         (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 &&
         (stat("/proc/self/ns/user", &users) != 0 || users.st_ino == kInitialUserNamespace);
}

// The contexts that have pinned memory for this process, each with its serial.
struct Pinners {
  // A forked child starts with nothing pinned, and must not inherit a lock that is held.
  static Pinners& OfProcess() {
    static Pinners* pinners = [] {
      pthread_atfork(nullptr, nullptr, [] { pinners = new Pinners; });
      return new Pinners;
    }();
    return *pinners;
  }

  uint64_t Pages() {
    uint64_t total = 0;
    std::erase_if(contexts, [&total](const auto& entry) {
      const auto& [record, serial] = entry;
      const bool gone = record->serial != serial || record->destroyed;
      if (!gone) total += record->pinned_pages;
      return gone;
    });
    return total;
  }

  std::mutex mutex;
  std::map<ContextRecord*, uint32_t> contexts;
};

}  // namespace

void ReportLimitOf(const Arena& arena) { g_report_no_limit = !arena.fabric().memlock_limit; }

PinnedPages::~PinnedPages() {
  if (pages_ != 0) owner_->pinned_pages -= pages_;
}

int PinnedPages::PinRange(const Arena& arena, ContextRecord& owner, uintptr_t start,
                          size_t length) {
  const size_t page_bytes = getpagesize();
  const uint64_t pages = (start + length - 1) / page_bytes - start / page_bytes + 1;
  rlimit limit;
  prlimit(0, RLIMIT_MEMLOCK, nullptr, &limit);

  Pinners& pinners = Pinners::OfProcess();
  const std::lock_guard lock(pinners.mutex);
  if (pinners.Pages() + pages > limit.rlim_cur / page_bytes && arena.fabric().memlock_limit &&
      !HasCapIpcLock()) {
    return limit.rlim_cur == 0 ? EPERM : ENOMEM;
  }
  pinners.contexts[&owner] = owner.serial;
  owner.pinned_pages += pages;
  owner_ = &owner;
  pages_ = pages;
  return 0;
}

// Stricter than mlx5_ib, which pins one page for 64 queues' doorbell records.
int PinnedPages::PinQueue(const Arena& arena, ContextRecord& owner, size_t ring_bytes) {
  return PinRange(arena, owner, 0, ring_bytes + getpagesize());
}

}  // namespace softhca

// ASan calls this while it starts, before instrumented code can run.
extern "C" [[gnu::no_sanitize_address]] int getrlimit(__rlimit_resource_t resource,
                                                      rlimit* limit) noexcept {
  const int result = prlimit(0, static_cast<__rlimit_resource>(resource), nullptr, limit);
  if (result == 0 && resource == RLIMIT_MEMLOCK && softhca::g_report_no_limit) {
    *limit = {RLIM_INFINITY, RLIM_INFINITY};
  }
  return result;
}
