#include "daemon/services/sockets.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <thread>

#include "base/error.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {

Result<Fd> ListenLocally(Inherited& inherited, const std::string& name, const std::string& path,
                         int type) {
  if (auto passed = inherited.extract(name)) {
    fcntl(passed.mapped().get(), F_SETFL, O_NONBLOCK);
    return std::move(passed.mapped());
  }
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return SystemError(ENAMETOOLONG, "listen on " + path, "Shorten node.runtime_dir");
  }
  path.copy(address.sun_path, path.size());
  Fd listener(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  unlink(path.c_str());
  if (!listener ||
      bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 ||
      chmod(path.c_str(), 0666) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError(errno, "listen on " + path);
  }
  return listener;
}

Result<Fd> AcceptConnection(int listener, const char* whom) {
  Fd socket(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const int code = errno;
  if (socket || code == EAGAIN || code == ECONNABORTED || code == EINTR) return socket;
  Error error = SystemError(code, std::string("accept ") + whom);
  Log(Severity::kError, whom, error.message);
  return error;
}

void AcceptOnNewThread(int listener, const char* whom, std::function<void(Fd)> take) {
  std::thread([listener, whom, take = std::move(take)] {
    while (true) {
      pollfd waiting{.fd = listener, .events = POLLIN};
      poll(&waiting, 1, -1);
      Result<Fd> socket = AcceptConnection(listener, whom);
      if (!socket.ok()) {
        std::this_thread::sleep_for(kPauseAfterFailedAccept);
      } else if (socket->valid()) {
        take(*std::move(socket));
      }
    }
  }).detach();
}

}  // namespace xrcm::daemon
