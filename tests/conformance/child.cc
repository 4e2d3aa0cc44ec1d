#include "tests/conformance/child.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

#include "tests/conformance/rig.h"

namespace conformance {

void Line::Send(const void* data, size_t size) const {
  Require(send(socket_, data, size, MSG_NOSIGNAL) > 0, "write to the other process");
}

void Line::Receive(void* data, size_t size) const {
  Require(Readable(socket_, kDeadline) && recv(socket_, data, size, 0) == ssize_t(size),
          "hear from the other process");
}

Child::Child(const std::function<void(const Line&)>& body) {
  int ends[2];
  Require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "socketpair");
  std::fflush(nullptr);
  pid_ = fork();
  Require(pid_ >= 0, "fork");
  socket_ = ends[pid_ == 0];
  close(ends[pid_ != 0]);
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body(*this);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "child: %s\n", error.what());
    _exit(1);
  }
  _exit(0);
}

Child::~Child() {
  if (pid_ != 0) Kill();
  close(socket_);
}

void Child::Stop() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Child::Continue() const { kill(pid_, SIGCONT); }

void Child::Kill() {
  kill(pid_, SIGKILL);
  Wait();
}

int Child::Wait() {
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

void Idle() {
  while (true) pause();
}

}  // namespace conformance
