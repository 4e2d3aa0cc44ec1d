#include "client/lib/process.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <mutex>
#include <set>

#include "base/error.h"

// The linker sends every pthread_create of the library here, gRPC's too. A thread inherits its
// creator's mask, so there is no moment at which it could take a signal.
extern "C" int __real_pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
extern "C" int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                     void* (*body)(void*), void* argument) {
  sigset_t blocked, before;
  sigfillset(&blocked);
  // A fault must still reach the application's crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const int result = __real_pthread_create(thread, attributes, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return result;
}

namespace xrcm::client {
namespace {

struct ForkState {
  std::mutex mutex;
  // The file tells a descriptor from a later one with its number.
  std::map<int, std::pair<dev_t, ino_t>> by_fd;
  std::set<Attention*> flags;
};

// Never destroyed: the library's threads run on while the process exits.
ForkState& Private() {
  static auto* state = new ForkState;
  return *state;
}

void InChild() {
  g_forked = true;
  for (Attention* flag : Private().flags) *flag = 1;
  const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (const auto& [fd, file] : Private().by_fd) {
    struct stat now{};
    if (fstat(fd, &now) == 0 && file == std::pair(now.st_dev, now.st_ino)) {
      dup3(nothing.get(), fd, O_CLOEXEC);
    }
  }
  Private().mutex.unlock();
}

}  // namespace

bool g_forked = false;

void WatchForks() {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork([] { Private().mutex.lock(); }, [] { Private().mutex.unlock(); }, InChild);
  });
}

void KeepFromChildren(int fd) {
  struct stat file{};
  if (fstat(fd, &file) != 0) return;
  const std::lock_guard lock(Private().mutex);
  Private().by_fd[fd] = {file.st_dev, file.st_ino};
}

void ForgetForChildren(int fd) {
  const std::lock_guard lock(Private().mutex);
  Private().by_fd.erase(fd);
}

void RaiseInChildren(Attention* flag) {
  const std::lock_guard lock(Private().mutex);
  Private().flags.insert(flag);
}

void ForgetForChildren(Attention* flag) {
  const std::lock_guard lock(Private().mutex);
  Private().flags.erase(flag);
}

Status Thread::Start(const char* name, std::function<void()> body) {
  body_ = std::move(body);
  const auto run = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  if (const int code = pthread_create(&thread_, nullptr, run, this); code != 0) {
    return SystemError(code, "start a thread", "See the limit on processes (`ulimit -u`)");
  }
  running_ = true;
  pthread_setname_np(thread_, name);
  return {};
}

void Thread::Join() {
  if (std::exchange(running_, false)) pthread_join(thread_, nullptr);
}

void Flag::Set(bool raised) {
  if (std::exchange(raised_, raised) == raised || !fd_) return;
  eventfd_t count = 1;
  raised ? eventfd_write(fd_.get(), count) : eventfd_read(fd_.get(), &count);
}

Result<int> Flag::fd() {
  if (!fd_) fd_.Reset(eventfd(raised_ ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (const int code = errno; !fd_) return SystemError(code, "create an eventfd");
  return fd_.get();
}

}  // namespace xrcm::client
