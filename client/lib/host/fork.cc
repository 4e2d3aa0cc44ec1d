#include "client/lib/host/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

namespace xrcm::client {
namespace {

constinit std::atomic<bool> g_forked = false;

struct ForkState {
  // Held across a fork, so that the child finds the tables whole.
  std::mutex mutex;
  // The file tells a descriptor from a later one with the same number.
  std::map<int, std::pair<dev_t, ino_t>> private_files;
  std::set<ForkFlag*> flags;
  bool used = false;
};

Immortal<ForkState> g_fork_state;

void CutChildOff() {
  g_forked = g_fork_state->used;
  for (ForkFlag* flag : g_fork_state->flags) flag->word = 1;
  for (const auto& [fd, file] : g_fork_state->private_files) {
    struct stat now{};
    if (fstat(fd, &now) != 0 || file != std::pair(now.st_dev, now.st_ino)) continue;
    // Closed first, so that this works with no descriptor to spare. The number stays taken, in case
    // the child uses a verbs context that it inherited.
    close(fd);
    const int null = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (null < 0 || null == fd) continue;
    dup3(null, fd, O_CLOEXEC);
    close(null);
  }
  g_fork_state->mutex.unlock();
}

// At load, like ResetInChildren.
const int g_watching_forks [[maybe_unused]] = pthread_atfork(
    [] { g_fork_state->mutex.lock(); }, [] { g_fork_state->mutex.unlock(); }, CutChildOff);

}  // namespace

bool IsForkedChild() { return g_forked; }

bool ResetInChildren(void (*reset)()) { return pthread_atfork(nullptr, nullptr, reset) == 0; }

void KeepFromChildren(int fd) {
  struct stat file{};
  if (fstat(fd, &file) != 0) return;
  const std::lock_guard lock(g_fork_state->mutex);
  g_fork_state->private_files[fd] = {file.st_dev, file.st_ino};
}

void StopKeepingFromChildren(int fd) {
  const std::lock_guard lock(g_fork_state->mutex);
  g_fork_state->private_files.erase(fd);
}

ForkFlag::ForkFlag() {
  const std::lock_guard lock(g_fork_state->mutex);
  g_fork_state->flags.insert(this);
  g_fork_state->used = true;
}

ForkFlag::~ForkFlag() {
  const std::lock_guard lock(g_fork_state->mutex);
  g_fork_state->flags.erase(this);
}

}  // namespace xrcm::client
