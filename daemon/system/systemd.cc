#include "daemon/system/systemd.h"

#include <fcntl.h>
#include <poll.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/error.h"
#include "base/try.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {
namespace {

Status Notified(int result) {
  if (result >= 0) return {};
  return SystemError(-result, "reach systemd's descriptor store");
}

// Not of the form that a domain's descriptors have.
constexpr char kProbeName[] = "probe";
constexpr char kDropped[] =
    "systemd drops the daemon's descriptors, so a restart would lose domains. Check that the "
    "unit's FileDescriptorStoreMax equals its FDSTORE, and that SELinux lets systemd hold "
    "InfiniBand devices (see the operator's guide)";

struct StoreState {
  // Held from a Park's start to the end of its probe, so that no room is freed in between, and so
  // that probes share their name and their spare slot.
  std::mutex mutex;
  std::set<std::string> dropped;
  std::atomic<bool> any_dropped = false;
};

// Never destroyed, since worker threads outlive `main`.
StoreState& TheStore() {
  static StoreState& state = *new StoreState;
  return state;
}

Status SendToStore(const std::string& name, const std::vector<int>& fds) {
  const std::string message = "FDSTORE=1\nFDPOLL=0\nFDNAME=" + name;
  return Notified(sd_pid_notify_with_fds(0, 0, message.c_str(), fds.data(), fds.size()));
}

Status RemoveFromStore(const std::string& name) {
  return Notified(sd_notify(0, ("FDSTOREREMOVE=1\nFDNAME=" + name).c_str()));
}

// Sends the descriptor with the writing end of a pipe behind it. Linux stops at the first
// descriptor that the receiver may not have, and systemd closes what it has no room for. Either way
// the pipe hangs up. systemd ignores a second copy of a file that it holds, so this undoes no Park.
Result<bool> ProbeStore(int fd) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError(errno, "test the descriptor store");
  const Fd reading(ends[0]);
  Fd writing(ends[1]);
  XRCM_RETURN_IF_ERROR(SendToStore(kProbeName, {fd, writing.get()}));
  writing.Reset();
  const Status awaited = AwaitStore();
  pollfd hang_up{.fd = reading.get()};
  const bool held = poll(&hang_up, 1, 0) == 0;
  XRCM_RETURN_IF_ERROR(RemoveFromStore(kProbeName));
  if (!awaited.ok()) return awaited.error();
  return held;
}

// The caller holds the store's mutex.
Result<bool> ProbeAndRemember(StoreState& store, const std::string& name, int fd) {
  XRCM_ASSIGN_OR_RETURN(const bool held, ProbeStore(fd));
  if (held) {
    store.dropped.erase(name);
  } else {
    if (store.dropped.empty()) Log(Severity::kError, "store", kDropped);
    store.dropped.insert(name);
  }
  store.any_dropped = !store.dropped.empty();
  return held;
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
  // The last daemon died in the middle of a probe.
  if (inherited.erase(kProbeName) != 0) std::ignore = RemoveFromStore(kProbeName);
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
  StoreState& store = TheStore();
  const std::lock_guard lock(store.mutex);
  XRCM_RETURN_IF_ERROR(SendToStore(name, {fd}));
  XRCM_RETURN_IF_ERROR(ProbeAndRemember(store, name, fd));
  return {};
}

Status Unpark(const std::string& name) {
  if (StoreCapacity() == 0) return {};
  StoreState& store = TheStore();
  const std::lock_guard lock(store.mutex);
  store.dropped.erase(name);
  store.any_dropped = !store.dropped.empty();
  return RemoveFromStore(name);
}

// This has no timeout, because giving up on a busy systemd would lose a running job.
Status AwaitStore() {
  if (StoreCapacity() == 0) return {};
  return Notified(sd_notify_barrier(0, UINT64_MAX));
}

Result<bool> TryStore(int fd) {
  if (StoreCapacity() == 0) return true;
  StoreState& store = TheStore();
  const std::lock_guard lock(store.mutex);
  return ProbeAndRemember(store, kProbeName, fd);
}

std::string StoreFault() { return TheStore().any_dropped ? kDropped : ""; }

bool StoreKeepsDomains() {
  static const bool has_store = StoreCapacity() > 0;
  return has_store && !TheStore().any_dropped;
}

}  // namespace xrcm::daemon
