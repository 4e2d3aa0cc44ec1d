// The calls of sd-daemon(3) that xrcmd makes. conda-forge has libsystemd without its headers.
#ifndef TOOLS_CONDA_INCLUDE_SYSTEMD_SD_DAEMON_H_
#define TOOLS_CONDA_INCLUDE_SYSTEMD_SD_DAEMON_H_

#include <sys/types.h>

#include <cstdint>

#define SD_LISTEN_FDS_START 3

extern "C" {
int sd_listen_fds_with_names(int unset_environment, char*** names);
int sd_notify(int unset_environment, const char* state);
int sd_notify_barrier(int unset_environment, uint64_t timeout_us);
int sd_pid_notify_with_fds(pid_t pid, int unset_environment, const char* state, const int* fds,
                           unsigned count);
int sd_watchdog_enabled(int unset_environment, uint64_t* interval_us);
}

#endif  // TOOLS_CONDA_INCLUDE_SYSTEMD_SD_DAEMON_H_
