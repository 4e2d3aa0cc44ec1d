#include "sim/softhca/common/wire.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>

namespace softhca {

std::optional<sockaddr_un> SocketAddress(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) return std::nullopt;
  path.copy(address.sun_path, path.size());
  return address;
}

Fd Connect(const std::string& path) {
  const std::optional<sockaddr_un> address = SocketAddress(path);
  if (!address) {
    errno = ENAMETOOLONG;
    return {};
  }
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const auto* generic = reinterpret_cast<const sockaddr*>(&*address);
  if (!fd || TEMP_FAILURE_RETRY(connect(fd.get(), generic, sizeof(*address))) != 0) return {};
  return fd;
}

int SendMessage(int socket, const void* data, size_t size, int fd) {
  iovec body = {const_cast<void*>(data), size};
  msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (fd != -1) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &fd, sizeof(fd));
  }
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 ? errno : 0;
}

int ReceiveMessage(int socket, void* data, size_t size, Fd* fd) {
  iovec body = {data, size};
  alignas(cmsghdr) char control[CMSG_LEN(sizeof(int))];
  msghdr message = {
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
  const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (got < 0) return errno;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr) {
    int number;
    std::memcpy(&number, CMSG_DATA(header), sizeof(number));
    Fd owned(number);
    if (fd != nullptr) *fd = std::move(owned);
  }
  if (got == 0) return EPIPE;
  if (static_cast<size_t>(got) != size || (message.msg_flags & MSG_TRUNC) != 0) return EPROTO;
  return (message.msg_flags & MSG_CTRUNC) != 0 ? EMFILE : 0;
}

Reply Exchange(int socket, Request request, int fd, Fd* received) {
  // A process that shared the socket may have died and left its reply behind.
  request.token = Clock::now().time_since_epoch().count();
  if (SendMessage(socket, &request, sizeof(request), fd) != 0) return {.error = EIO};
  Reply reply = {};
  do {
    const int error = ReceiveMessage(socket, &reply, sizeof(reply), received);
    if (error != 0) return {.error = error == EMFILE ? EMFILE : EIO};
  } while (reply.token != request.token);
  return reply;
}

uint64_t PidNamespace() {
  struct stat status;
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace softhca
