// A Unix socket between two endpoints of one user, or one that listens for them. Its name is
// abstract, so it leaves no file. No call blocks. One thread at a time.

#ifndef PROVIDER_SHM_SOCKET_H_
#define PROVIDER_SHM_SOCKET_H_

#include <sys/types.h>

#include <span>
#include <string>

#include "base/fd.h"
#include "provider/common/io_vector.h"
#include "provider/shm/uninherited_fd.h"

namespace xrcm::ofi::shm {

class Socket {
 public:
  // These three give an invalid socket, with errno set, if they fail. Anybody can use an abstract
  // name, so they give EACCES for another user's process, before anything is sent or read.
  static Socket Listen(const std::string& name);
  static Socket Dial(const std::string& name);
  Socket Accept() const;

  explicit operator bool() const { return static_cast<bool>(fd_); }
  int fd() const { return fd_.get(); }
  // 0 if the other process is outside this one's pid namespace.
  pid_t peer_pid() const { return peer_pid_; }

  // Sends one message, and with it `passed_fd` unless that is -1. Returns 0 or an errno.
  int Send(Bytes message, int passed_fd = -1) const;
  // Gives the size of one message, 0 once the other side has closed, or -1 if there is none yet.
  ssize_t Receive(std::span<char> message, Fd& passed_fd) const;
  // The other side sees the socket as closed.
  void StopSending() const;

 private:
  static Socket Create();
  // Gives the socket back if its other side is this user's.
  static Socket CheckUser(Socket socket);

  UninheritedFd fd_;
  pid_t peer_pid_ = 0;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_SOCKET_H_
