#include "client/lib/rpc/sockets.h"

#include <endian.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/escape.h"
#include "base/try.h"
#include "client/lib/host/fork.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

// ECONNRESET and ECONNREFUSED say that the daemon is restarting.
Result<Fd> AskForDomainFile(const std::string& path, uint64_t client_id, Deadline deadline) {
  XRCM_ASSIGN_OR_RETURN(const Fd link, Dial(path, SOCK_SEQPACKET));
  const std::string what = "fetch the domain's file from " + Quote(path);
  const uint64_t request = htole64(client_id);
  if (send(link.get(), &request, sizeof request, MSG_NOSIGNAL) != sizeof request) {
    return SystemError(ECONNRESET, what);
  }
  for (pollfd answer{link.get(), POLLIN, 0}; answer.revents == 0;) {
    if (Clock::now() >= deadline) return SystemError(ETIMEDOUT, what);
    poll(&answer, 1, MillisecondsUntil(deadline));
  }

  uint32_t code = 0;
  iovec part{&code, sizeof code};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
  msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  if (recvmsg(link.get(), &message, MSG_CMSG_CLOEXEC) != sizeof code) {
    return SystemError(ECONNRESET, what);
  }
  if (code != 0) return SystemError(static_cast<int>(le32toh(code)), what);
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  // The kernel drops a descriptor for which the receiver has no room.
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return SystemError(EMFILE, what);
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return Fd(fd);
}

}  // namespace

Result<Fd> Dial(const std::string& path, int type) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const auto failure = [&](int code, const std::string& advice) {
    return SystemError(code, "reach xrcmd at " + Quote(path), advice);
  };
  if (path.size() >= sizeof address.sun_path) {
    return failure(ENAMETOOLONG, "The path of a socket has at most 107 bytes");
  }
  path.copy(address.sun_path, path.size());
  Fd link(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (link && connect(link.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) {
    KeepFromChildren(link.get());
    return link;
  }
  const int code = errno;
  if (code != ENOENT && code != ECONNREFUSED) return failure(code, "");
  return Error{ECONNREFUSED, failure(code,
                                     "The daemon is not running: start it with `systemctl start "
                                     "xrcmd`, or set XRCM_SOCKET to its socket")
                                 .message};
}

Result<Fd> FetchDomainFile(const std::string& daemon_socket, uint64_t client_id,
                           Deadline deadline) {
  const std::string path =
      daemon_socket.substr(0, daemon_socket.rfind('/') + 1) + protocol::kHandoverSocketName;
  for (Milliseconds pause(1);; pause = std::min(2 * pause, Milliseconds(100))) {
    Result<Fd> file = AskForDomainFile(path, client_id, deadline);
    const int code = file.code();
    if (code != ECONNRESET && code != ECONNREFUSED && code != EAGAIN) return file;
    if (Clock::now() + pause >= deadline) return Error{ETIMEDOUT, file.error().message};
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace xrcm::client
