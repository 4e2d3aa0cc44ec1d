#include "daemon/services/handover.h"

#include <endian.h>
#include <sys/socket.h>

#include <cstring>

#include "daemon/core/node.h"
#include "daemon/services/sockets.h"
#include "daemon/system/fault_point.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

// A failed send is ignored: it means that the caller has gone.
void SendFile(int socket, int error, int file) {
  uint32_t code = htole32(error);
  iovec body{&code, sizeof(code)};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(file))] = {};
  if (error == 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(file)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  }
  sendmsg(socket, &message, MSG_NOSIGNAL);
}

}  // namespace

Handover::Handover(Loop& loop, Node& node, Fd listener, std::function<int(DomainId)> file_of)
    : loop_(loop), node_(node), listener_(std::move(listener)), file_of_(std::move(file_of)) {
  WatchListener();
}

void Handover::WatchListener() {
  listening_.emplace(loop_, listener_.get(), [this] { AcceptRequester(); });
}

void Handover::AcceptRequester() {
  Result<Fd> accepted = AcceptConnection(listener_.get(), "a request for a domain's file");
  if (!accepted.ok()) {
    listening_.reset();
    loop_.RunAfter(kPauseAfterFailedAccept, [this] { WatchListener(); });
    return;
  }
  Fd socket = *std::move(accepted);
  if (!socket) return;
  const int fd = socket.get();
  const Result<Caller> caller = CallerOf(fd);
  if (!caller.ok()) return;
  size_t& count = requesters_by_user_[caller->uid];
  if (count >= node_.settings().limits.sockets_per_user) return SendFile(fd, EDQUOT, -1);
  ++count;
  Requester& requester = requesters_[fd];
  requester.socket = std::move(socket);
  requester.caller = *caller;
  requester.watch.emplace(loop_, fd, [this, fd] { AnswerRequest(fd); });
}

void Handover::AnswerRequest(int socket) {
  const Caller caller = requesters_.at(socket).caller;
  uint64_t client = 0;
  const ssize_t size = recv(socket, &client, sizeof(client), MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return;
  if (size == sizeof(client)) {
    FaultPoint("handover");
    const Result<DomainId> domain = node_.DomainForHandover(caller, ClientId{le64toh(client)});
    SendFile(socket, domain.code(), domain.ok() ? file_of_(*domain) : -1);
  } else {
    SendFile(socket, EINVAL, -1);
  }
  requesters_.erase(socket);
  if (--requesters_by_user_[caller.uid] == 0) requesters_by_user_.erase(caller.uid);
}

}  // namespace xrcm::daemon
