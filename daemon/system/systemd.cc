#include "daemon/system/systemd.h"

#include <systemd/sd-daemon.h>

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "base/error.h"

namespace xrcm::daemon {
namespace {

Status Notified(int result) {
  if (result >= 0) return {};
  return SystemError(-result, "reach systemd's descriptor store");
}

}  // namespace

Inherited TakeInherited() {
  char** names = nullptr;
  const int count = sd_listen_fds_with_names(/*unset_environment=*/1, &names);
  Inherited inherited;
  for (int i = 0; i < count; ++i) {
    inherited.emplace(names[i], Fd(SD_LISTEN_FDS_START + i));
    std::free(names[i]);
  }
  std::free(names);
  return inherited;
}

size_t StoreCapacity() {
  const char* setting = std::getenv("FDSTORE");
  size_t capacity = 0;
  return setting && std::getenv("NOTIFY_SOCKET") && absl::SimpleAtoi(setting, &capacity) ? capacity
                                                                                         : 0;
}

Status Park(const std::string& name, int fd) {
  if (StoreCapacity() == 0) return {};
  const std::string message = "FDSTORE=1\nFDPOLL=0\nFDNAME=" + name;
  return Notified(sd_pid_notify_with_fds(0, 0, message.c_str(), &fd, 1));
}

Status Unpark(const std::string& name) {
  if (StoreCapacity() == 0) return {};
  return Notified(sd_notify(0, ("FDSTOREREMOVE=1\nFDNAME=" + name).c_str()));
}

// This has no timeout, because giving up on a busy systemd would lose a running job.
Status AwaitStore() {
  if (StoreCapacity() == 0) return {};
  return Notified(sd_notify_barrier(0, UINT64_MAX));
}

}  // namespace xrcm::daemon
