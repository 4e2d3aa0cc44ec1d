#include "provider/shm/socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstddef>
#include <cstring>
#include <fstream>

namespace xrcm::ofi::shm {
namespace {

// Calls bind or connect.
int UseName(int (*call)(int, const sockaddr*, socklen_t), int fd, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t size = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(fd, reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size));
}

// A user namespace shows all the users that it does not map as one, the overflow user. If that is
// this process's own id, the kernel's word on a peer proves nothing.
bool CanTellUsersApart() {
  uid_t overflow = 65534;
  if (uid_t set = 0; std::ifstream("/proc/sys/kernel/overflowuid") >> set) overflow = set;
  if (geteuid() != overflow) return true;
  uint64_t inside = 0, outside = 0, count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count == UINT32_MAX;
}

}  // namespace

Socket Socket::Create() {
  Socket result;
  result.fd_ = UninheritedFd::Open(
      [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  return result;
}

Socket Socket::CheckUser(Socket socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (!socket || getsockopt(socket.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  if (peer.uid != geteuid()) {
    errno = EACCES;
    return {};
  }
  socket.peer_pid_ = peer.pid;
  return socket;
}

Socket Socket::Listen(const std::string& name) {
  if (!CanTellUsersApart()) {
    errno = EACCES;
    return {};
  }
  Socket socket = Create();
  if (!socket || UseName(bind, socket.fd(), name) != 0 || listen(socket.fd(), SOMAXCONN) != 0) {
    return {};
  }
  return socket;
}

Socket Socket::Dial(const std::string& name) {
  Socket socket = Create();
  if (!socket || UseName(connect, socket.fd(), name) != 0) return {};
  return CheckUser(std::move(socket));
}

Socket Socket::Accept() const {
  Socket socket;
  socket.fd_ = UninheritedFd::Open(
      [this] { return accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  return CheckUser(std::move(socket));
}

int Socket::Send(Bytes message, int passed_fd) const {
  iovec bytes = {const_cast<char*>(message.data()), message.size()};
  msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (passed_fd >= 0) {
    header.msg_control = control;
    header.msg_controllen = sizeof(control);
    cmsghdr* const rights = CMSG_FIRSTHDR(&header);
    *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &passed_fd, sizeof(int));
  }
  return sendmsg(fd(), &header, MSG_NOSIGNAL) < 0 ? errno : 0;
}

ssize_t Socket::Receive(std::span<char> message, Fd& passed_fd) const {
  iovec bytes = {message.data(), message.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  // With room for exactly one descriptor, the kernel closes any others.
  msghdr header = {.msg_iov = &bytes,
                   .msg_iovlen = 1,
                   .msg_control = control,
                   .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t size = recvmsg(fd(), &header, MSG_CMSG_CLOEXEC);
  // A side that closes with unread messages causes this error, once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(fd(), &header, MSG_CMSG_CLOEXEC);
  if (size < 0) return errno == ECONNRESET ? 0 : -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights && rights->cmsg_type == SCM_RIGHTS) {
    int received = -1;
    std::memcpy(&received, CMSG_DATA(rights), sizeof(int));
    passed_fd.Reset(received);
  }
  return size;
}

void Socket::StopSending() const { shutdown(fd(), SHUT_WR); }

}  // namespace xrcm::ofi::shm
