#include "daemon/system/process.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <fstream>
#include <sstream>

#include "base/error.h"

namespace xrcm::daemon {
namespace {

// Returns 0 where /proc hides other users' processes. Only the pid identifies a process there.
uint64_t StartTimeOf(uint32_t pid) {
  // Fields are counted from the end of the command's name, which may contain any character.
  constexpr int kFieldsBeforeStartTime = 19;
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < kFieldsBeforeStartTime; ++i) fields >> skipped;
  uint64_t start_time = 0;
  fields >> start_time;
  return start_time;
}

}  // namespace

Result<Caller> CallerOf(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return SystemError(errno, "read a caller's credentials");
  }
  const uint32_t pid = peer.pid;
  return Caller{peer.uid, {pid, StartTimeOf(pid)}, peer.uid == 0 || peer.uid == geteuid()};
}

Result<Fd> OpenProcess(const Process& process) {
  Fd pidfd(static_cast<int>(syscall(SYS_pidfd_open, process.pid, 0)));
  // EINVAL and ENOENT mean that the pid has been reused as the id of a thread.
  if (const int code = errno; !pidfd) {
    return SystemError(code == EINVAL || code == ENOENT ? ESRCH : code,
                       "watch process " + std::to_string(process.pid));
  }
  // If the start time cannot be read, the process is assumed to be the right one. The pidfd still
  // shows when it ends.
  const uint64_t start_time = StartTimeOf(process.pid);
  if (start_time != 0 && process.start_time != 0 && start_time != process.start_time) {
    return Error{ESRCH, "another process has that pid"};
  }
  return pidfd;
}

Time SinceBoot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + Time(now.tv_nsec / 1000);
}

}  // namespace xrcm::daemon
