#include "sim/cli/descriptor_store.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <system_error>

namespace sim {
namespace {

bool SameOpenFile(int a, int b) {
  const long order = syscall(SYS_kcmp, getpid(), getpid(), KCMP_FILE, a, b);
  if (order >= 0) return order == 0;
  // Containers often forbid kcmp. systemd then goes by the inode and the flags.
  struct stat first, second;
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino && fcntl(a, F_GETFL) == fcntl(b, F_GETFL);
}

bool IsValidName(const std::string& name) {
  return !name.empty() && name.size() <= 255 &&
         std::ranges::all_of(name, [](char c) { return c >= ' ' && c < 127 && c != ':'; });
}

}  // namespace

bool DescriptorStore::Add(const std::string& name, Fd fd, bool poll) {
  if (entries_.size() >= capacity_) return false;
  for (const Entry& entry : entries_) {
    if (SameOpenFile(entry.fd.get(), fd.get())) return true;
  }
  const auto entry =
      entries_.insert(entries_.end(), {IsValidName(name) ? name : "stored", std::move(fd)});
  if (!poll) return true;
  try {
    entry->hang_up = loop_.Watch(entry->fd.get(), 0, [this, entry] { entries_.erase(entry); });
  } catch (const std::system_error& error) {
    // A file that cannot be polled is kept.
    if (error.code() != std::errc::operation_not_permitted) throw;
  }
  return true;
}

void DescriptorStore::Remove(const std::string& name) {
  entries_.remove_if([&](const Entry& entry) { return entry.name == name; });
}

}  // namespace sim
