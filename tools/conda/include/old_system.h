// What xrcm uses that is newer than the headers of glibc 2.28 and Linux 4.18. Every file of a
// conda build includes this first. The numbers are x86-64's.
#ifndef TOOLS_CONDA_INCLUDE_OLD_SYSTEM_H_
#define TOOLS_CONDA_INCLUDE_OLD_SYSTEM_H_

#define SYS_pidfd_send_signal 424
#define SYS_pidfd_open 434
#define SYS_close_range 436
#define SYS_pidfd_getfd 438
#define UFFD_USER_MODE_ONLY 1
#define F_SEAL_FUTURE_WRITE 0x10
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#define MADV_DONTNEED_LOCKED 24
#define MREMAP_DONTUNMAP 4

// The provider's headers are libfabric 1.22's, and expect this from 1.15's fabric.h.
#define FI_FORMAT_PRINTF(string, first) __attribute__((format(printf, string, first)))

#ifdef __cplusplus
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

// tools/runtime defines these two.
extern "C" uint32_t arc4random();
extern "C" void arc4random_buf(void* buffer, size_t size);

inline pid_t gettid() { return syscall(SYS_gettid); }

inline const char* sigabbrev_np(int signal) {
  static constexpr const char* kNames[] = {
      nullptr, "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1",
      "SEGV",  "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN",
      "TTOU",  "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "POLL", "PWR",  "SYS"};
  return signal > 0 && signal <= SIGSYS ? kNames[signal] : nullptr;
}

inline void closefrom(int first) {
  if (syscall(SYS_close_range, first, ~0U, 0) == 0) return;
  for (long fd = first, end = sysconf(_SC_OPEN_MAX); fd < end; ++fd) close(fd);
}
#endif

#endif  // TOOLS_CONDA_INCLUDE_OLD_SYSTEM_H_
