#include "provider/shm/uninherited_fd.h"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <type_traits>
#include <utility>

#include "provider/common/list.h"

namespace xrcm::ofi::shm {
namespace {

struct FdEntry {
  int fd = -1;  // First, so that its address is the entry's.
  Link<FdEntry> link;
};
static_assert(std::is_standard_layout_v<FdEntry>);

constinit std::mutex fd_entries_mutex;  // Held across a fork.
constinit List<FdEntry, &FdEntry::link> fd_entries;

void CloseAllInChild() {
  for (FdEntry* entry = fd_entries.front(); entry != nullptr; entry = entry->link.next) {
    if (entry->fd >= 0) close(std::exchange(entry->fd, -1));
  }
  fd_entries_mutex.unlock();
}

// At load time, since a fork could interrupt any later way of doing it once.
const int fork_handler_error = pthread_atfork([] { fd_entries_mutex.lock(); },
                                              [] { fd_entries_mutex.unlock(); }, CloseAllInChild);

}  // namespace

UninheritedFd UninheritedFd::Open(const std::function<int()>& open) {
  UninheritedFd result;
  errno = fork_handler_error;
  if (fork_handler_error != 0) return result;
  auto* const entry = new FdEntry;
  result.entry_.reset(&entry->fd);
  const std::lock_guard lock(fd_entries_mutex);
  fd_entries.PushBack(entry);
  entry->fd = open();
  return result;
}

void UninheritedFd::Closer::operator()(int* fd) const {
  const int saved = errno;
  {
    const std::unique_ptr<FdEntry> entry(reinterpret_cast<FdEntry*>(fd));
    const std::lock_guard lock(fd_entries_mutex);
    fd_entries.Remove(entry.get());
    if (entry->fd >= 0) close(entry->fd);
  }
  errno = saved;
}

}  // namespace xrcm::ofi::shm
