#include "provider/common/notice.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdio>

#include "base/escape.h"
#include "base/fd.h"
#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

constexpr uint32_t kQuietSeconds = 60;

// Remembers which lines were printed lately. All zeros is an empty one. It takes no lock, so that
// processes can share it, and a stopped one holds up nobody.
class RecentLines {
 public:
  // True if the caller is the one to print the line with this key.
  bool Claim(uint64_t key) {
    const auto now = static_cast<uint32_t>(std::chrono::system_clock::now().time_since_epoch() /
                                           std::chrono::seconds(1));
    const std::atomic_ref slot(slots_[key % std::size(slots_)]);
    uint64_t seen = slot;
    do {
      if (seen >> 32 == key >> 32 && now - static_cast<uint32_t>(seen) < kQuietSeconds) {
        return false;
      }
    } while (!slot.compare_exchange_weak(seen, key >> 32 << 32 | now));
    return true;
  }

 private:
  uint64_t slots_[512] = {};  // The upper half of a key, and the time in seconds.
};

// A name that the ranks of one launch on this node share. Empty outside a launch.
std::string NameLaunch() {
  if (const std::string_view name = ReadVariable("PMIX_NAMESPACE"); !name.empty()) {
    return std::string(name);
  }
  // With the older PMI, each rank has a socket to the node's launcher.
  const std::string_view number = ReadVariable("PMI_FD");
  int fd = -1;
  std::from_chars(number.begin(), number.end(), fd);
  ucred launcher = {};
  socklen_t size = sizeof(launcher);
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &launcher, &size) != 0) return "";
  return "pid " + std::to_string(launcher.pid);
}

// The ranks agree through a file, because the failure may be that there is no daemon. Each user has
// one, of a fixed size. If it cannot be used, the line is printed.
bool ClaimOnNode(uint64_t key) {
  const std::string_view directory = ReadVariable("TMPDIR");
  const std::string path = std::string(directory.empty() ? "/tmp" : directory) + "/xrcm-notices." +
                           std::to_string(geteuid());
  const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600));
  // Another user may have put something at that path first.
  struct stat facts = {};
  if (!file || fstat(file.get(), &facts) != 0 || facts.st_uid != geteuid() || facts.st_nlink != 1 ||
      posix_fallocate(file.get(), 0, sizeof(RecentLines)) != 0) {
    return true;
  }
  void* const shared =
      mmap(nullptr, sizeof(RecentLines), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (shared == MAP_FAILED) return true;
  const bool claimed = static_cast<RecentLines*>(shared)->Claim(key);
  munmap(shared, sizeof(RecentLines));
  return claimed;
}

}  // namespace

void TellUser(const Failure& failure) noexcept try {
  static constinit RecentLines of_this_process;
  // The code alone, since this may run for each of thousands of failed operations.
  if (!of_this_process.Claim(static_cast<uint64_t>(failure.code))) return;
  const std::string launch = NameLaunch();
  if (!launch.empty() &&
      !ClaimOnNode(std::hash<std::string>()(launch + " " + std::to_string(failure.code)))) {
    return;
  }
  utsname host = {};
  uname(&host);
  const std::string line =
      Printable(std::string("xrcm on ") + host.nodename + ": " + failure.message) + "\n";
  std::fputs(line.c_str(), stderr);
  std::fflush(stderr);
} catch (const std::bad_alloc&) {
  std::fputs("xrcm: out of memory\n", stderr);
}

}  // namespace xrcm::ofi
