#include "bench/compare/group.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <stdexcept>

#include "bench/system.h"

namespace xrcm::bench {
namespace {

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

Fd Undelayed(int socket) {
  const int on = 1;
  setsockopt(CheckSystem(socket, "socket"), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return Fd(socket);
}

// A frame is a number, then bytes: first the rank alone, then the length of what follows.
bool SendFrame(const Fd& socket, uint32_t number, std::span<const std::byte> bytes) {
  iovec parts[] = {{&number, sizeof(number)}, {const_cast<std::byte*>(bytes.data()), bytes.size()}};
  const msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
  return sendmsg(socket.get(), &message, MSG_NOSIGNAL) == std::ssize(bytes) + 4;
}

bool ReceiveAll(const Fd& socket, void* data, size_t size) {
  return size == 0 || recv(socket.get(), data, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

}  // namespace

Hub::Hub() : listener_(Undelayed(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0))) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof(address);
  auto* any = reinterpret_cast<sockaddr*>(&address);
  CheckSystem(bind(listener_.get(), any, size), "bind to the loopback interface");
  CheckSystem(listen(listener_.get(), SOMAXCONN), "listen");
  CheckSystem(getsockname(listener_.get(), any, &size), "getsockname");
  port_ = ntohs(address.sin_port);
}

void Hub::Serve(uint32_t size, int abandon) {
  std::vector<Fd> ranks(size);
  for (uint32_t joined = 0; joined < size; ++joined) {
    pollfd waits[] = {{.fd = listener_.get(), .events = POLLIN}, {.fd = abandon}};
    CheckSystem(poll(waits, 2, -1), "poll");
    if (waits[0].revents == 0) return;
    Fd socket = Undelayed(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    uint32_t rank;
    if (!ReceiveAll(socket, &rank, sizeof(rank))) return;
    ranks.at(rank) = std::move(socket);
  }

  std::vector<std::byte> rows, column;
  for (;;) {
    uint32_t length = 0;
    for (size_t from = 0; from < size; ++from) {
      if (!ReceiveAll(ranks[from], &length, sizeof(length))) return;
      rows.resize(size_t{length} * size);
      if (!ReceiveAll(ranks[from], rows.data() + from * length, length)) return;
    }
    const size_t item = length / size;
    column.resize(length);
    for (size_t to = 0; to < size; ++to) {
      for (size_t from = 0; from < size; ++from) {
        std::copy_n(rows.data() + from * length + to * item, item, column.data() + from * item);
      }
      if (!SendFrame(ranks[to], length, column)) return;
    }
  }
}

Group::Group(Layout layout, uint16_t hub_port)
    : layout_(std::move(layout)), hub_(Undelayed(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0))) {
  const sockaddr_in address = Loopback(hub_port);
  CheckSystem(connect(hub_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              "connect to the hub");
  if (!SendFrame(hub_, rank(), {})) throw std::runtime_error("the hub has gone");
}

void Group::Send(std::span<const std::byte> items) {
  if (!SendFrame(hub_, items.size(), items)) throw std::runtime_error("another rank has left");
}

void Group::Receive(std::span<std::byte> items) {
  uint32_t length;
  if (!ReceiveAll(hub_, &length, sizeof(length)) || length != items.size() ||
      !ReceiveAll(hub_, items.data(), length)) {
    throw std::runtime_error("another rank has left");
  }
}

}  // namespace xrcm::bench
