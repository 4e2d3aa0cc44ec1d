#include "base/memlock.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace xrcm {
namespace {

// The kernel's PROC_USER_INIT_INO.
constexpr ino_t kInitialUserNamespace = 0xEFFFFFFD;

// The capability counts only in the initial user namespace, and so not in a rootless container.
bool MayLockAnyAmount() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  if (syscall(SYS_capget, &header, sets) != 0 ||
      (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) == 0) {
    return false;
  }
  struct stat own{};
  return stat("/proc/self/ns/user", &own) != 0 || own.st_ino == kInitialUserNamespace;
}

}  // namespace

std::optional<size_t> LockedMemoryLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
      MayLockAnyAmount()) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

}  // namespace xrcm
