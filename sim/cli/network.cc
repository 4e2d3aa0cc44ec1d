#include "sim/cli/network.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

#include <cerrno>
#include <stdexcept>

namespace sim {
namespace {

void Enable(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof(on));
}

Fd TcpSocket() {
  return Fd(Check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"));
}

}  // namespace

std::string NodeAddress(int node) {
  return "127.74." + std::to_string(node / 250) + "." + std::to_string(node % 250 + 1);
}

Port::Port(const std::string& host) : fd_(TcpSocket()) {
  address_.sin_family = AF_INET;
  inet_pton(AF_INET, host.c_str(), &address_.sin_addr);
  auto* address = reinterpret_cast<sockaddr*>(&address_);
  socklen_t size = sizeof(address_);
  Check(bind(fd(), address, size), "cannot bind to " + host + " (is the loopback interface up?)");
  Check(getsockname(fd(), address, &size), "getsockname");
  // Only now, or the kernel might have chosen a port that another cluster holds the same way.
  Enable(fd(), SOL_SOCKET, SO_REUSEADDR);
  Enable(fd(), SOL_SOCKET, SO_REUSEPORT);
}

std::string Port::ToString() const {
  char host[INET_ADDRSTRLEN];
  inet_ntop(AF_INET, &address_.sin_addr, host, sizeof(host));
  return std::string(host) + ":" + std::to_string(number());
}

Network::Network(EventLoop& loop, int nodes, bool relays)
    : loop_(loop), reach_(nodes, Reach::kOpen) {
  for (int node = 0; node < nodes; ++node) listeners_.emplace_back(NodeAddress(node));
  if (!relays) return;
  for (int from = 0; from < nodes; ++from) {
    for (int to = 0; to < nodes; ++to) {
      Relay& relay = relays_.emplace_back(Relay{Port(NodeAddress(to))});
      Check(listen(relay.port.fd(), SOMAXCONN), "listen");
      relay.watch = loop_.Watch(relay.port.fd(), EPOLLIN, [this, from, to] { Accept(from, to); });
    }
  }
}

const Port& Network::route(int from, int to) const {
  if (relays_.empty() || from == to) return listeners_[to];
  return relays_[from * listeners_.size() + to].port;
}

void Network::SetReach(int node, Reach reach) {
  RequireRelays();
  reach_[node] = reach;
  for (auto stream = streams_.begin(); stream != streams_.end();) Advance(stream++);
}

void Network::ResetStreams(int node) {
  RequireRelays();
  for (auto next = streams_.begin(); next != streams_.end();) {
    const StreamRef stream = next++;
    if (stream->from == node || stream->to == node) Reset(stream);
  }
}

void Network::RequireRelays() const {
  if (relays_.empty()) {
    throw std::runtime_error("the control network cannot be cut with --direct or --no-daemons");
  }
}

bool Network::Either(const Stream& stream, Reach reach) const {
  return reach_[stream.from] == reach || reach_[stream.to] == reach;
}

void Network::Accept(int from, int to) {
  const int relay = relays_[from * listeners_.size() + to].port.fd();
  Fd caller(accept4(relay, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!caller) {
    if (errno == EMFILE) Check(-1, "the relays need a higher `ulimit -Hn`, or use --direct");
    return;
  }
  const StreamRef stream = streams_.insert(streams_.end(), {from, to, {std::move(caller)}});
  Watch(stream, stream->caller);
  Advance(stream);
}

void Network::Advance(StreamRef stream) {
  if (Either(*stream, Reach::kReset)) return Reset(stream);
  if (Either(*stream, Reach::kBlackHole)) return;
  if (!stream->callee.socket && !Dial(stream)) return Reset(stream);
  if (!Forward(stream->caller, stream->callee) || !Forward(stream->callee, stream->caller)) {
    streams_.erase(stream);
  }
}

bool Network::Dial(StreamRef stream) {
  stream->callee.socket = TcpSocket();
  const sockaddr_in& address = listeners_[stream->to].address();
  const int result = connect(stream->callee.socket.get(),
                             reinterpret_cast<const sockaddr*>(&address), sizeof(address));
  if (result != 0 && errno != EINPROGRESS) return false;
  Watch(stream, stream->callee);
  return true;
}

void Network::Watch(StreamRef stream, Side& side) {
  Enable(side.socket.get(), IPPROTO_TCP, TCP_NODELAY);
  // Edge-triggered, so that a stream in a black hole costs nothing.
  side.watch = loop_.Watch(side.socket.get(), EPOLLIN | EPOLLOUT | EPOLLET,
                           [this, stream] { Advance(stream); });
}

// Moves bytes until one side would block. False once the stream has ended.
bool Network::Forward(Side& source, Side& sink) {
  for (;;) {
    if (sink.unsent.empty()) {
      char block[65536];
      const ssize_t size = read(source.socket.get(), block, sizeof(block));
      if (size <= 0) return size < 0 && errno == EAGAIN;
      sink.unsent.assign(block, size);
    }
    const ssize_t sent =
        send(sink.socket.get(), sink.unsent.data(), sink.unsent.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    sink.unsent.erase(0, sent);
  }
}

void Network::Reset(StreamRef stream) {
  const linger abort = {.l_onoff = 1, .l_linger = 0};
  for (const Side* side : {&stream->caller, &stream->callee}) {
    if (side->socket) setsockopt(side->socket.get(), SOL_SOCKET, SO_LINGER, &abort, sizeof(abort));
  }
  streams_.erase(stream);
}

}  // namespace sim
