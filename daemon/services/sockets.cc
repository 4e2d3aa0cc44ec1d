#include "daemon/services/sockets.h"

#include <fcntl.h>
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

Fd AcceptCaller(int listener) {
  Fd socket(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (const int code = errno; !socket && code != EAGAIN && code != ECONNABORTED && code != EINTR) {
    Log(Severity::kError, "socket", SystemError(code, "accept a local caller").message);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return socket;
}

}  // namespace xrcm::daemon
