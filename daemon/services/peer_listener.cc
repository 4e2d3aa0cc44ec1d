#include "daemon/services/peer_listener.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <climits>

#include "base/error.h"
#include "base/try.h"
#include "daemon/config/listen_address.h"
#include "daemon/services/sockets.h"

namespace xrcm::daemon {
namespace {

// Well within xrcctl's default timeout, so that the operator gets the explanation.
constexpr timeval kTrialTimeout{.tv_sec = 3};

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// Accepted sockets inherit the TCP options.
Result<Fd> ListenOn(const addrinfo& address, int user_timeout_ms) {
  Fd listener(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener) return SystemError(errno, "socket");
  if (address.ai_family == AF_INET6) SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  // This lets a launcher, such as xrcm-sim, reserve the port while no daemon runs.
  SetOption(listener, SOL_SOCKET, SO_REUSEPORT, 1);
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(listener, IPPROTO_TCP, TCP_USER_TIMEOUT, user_timeout_ms);
  // Linux cuts the backlog down to net.core.somaxconn.
  if (bind(listener.get(), address.ai_addr, address.ai_addrlen) != 0 ||
      listen(listener.get(), INT_MAX) != 0) {
    return SystemError(errno, "bind");
  }
  return listener;
}

// It is enough that one of the host's addresses can be bound.
Result<std::vector<Fd>> ListenOnHost(const std::string& host, uint16_t port, int user_timeout_ms) {
  XRCM_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, FindLocalAddresses(host));
  std::vector<Fd> sockets;
  Error last_error;
  for (const std::string& text : addresses) {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int code = getaddrinfo(text.c_str(), std::to_string(port).c_str(), &hints, &found)) {
      return Error{EADDRNOTAVAIL, gai_strerror(code)};
    }
    Result<Fd> listener = ListenOn(*found, user_timeout_ms);
    freeaddrinfo(found);
    if (listener.ok()) {
      sockets.push_back(*std::move(listener));
    } else {
      last_error = listener.error();
    }
  }
  if (sockets.empty()) return last_error;
  return sockets;
}

// The kernel completes a connection even if nobody ever accepts it. So this also closes its own
// half, and waits for the server to respond, with a greeting or by closing the other half. That
// needs no certificate, which has a check of its own.
Status ConnectAndAwaitResponse(int listener) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  getsockname(listener, address, &size);
  const Fd trial(socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!trial) return SystemError(errno, "socket");
  // Linux connects to a wildcard address over loopback, which may have IPv4 only.
  auto& ipv6 = reinterpret_cast<sockaddr_in6&>(storage).sin6_addr;
  if (storage.ss_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&ipv6)) {
    SetOption(trial, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &ipv6);
  }
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(trial.get(), SOL_SOCKET, option, &kTrialTimeout, sizeof(kTrialTimeout));
  }
  char first = 0;
  if (connect(trial.get(), address, size) == 0 && shutdown(trial.get(), SHUT_WR) == 0 &&
      recv(trial.get(), &first, 1, 0) >= 0) {
    return {};
  }
  return SystemError(errno == EAGAIN || errno == EINPROGRESS ? ETIMEDOUT : errno, "connect");
}

}  // namespace

Result<std::unique_ptr<PeerListener>> PeerListener::Open(Loop& loop, const Address& address,
                                                         int user_timeout_ms) {
  // Either wildcard stands for IPv4 and IPv6 together, or for IPv4 on a node without IPv6.
  const bool wildcard = IsWildcard(address.host);
  auto sockets = ListenOnHost(wildcard ? "::" : address.host, address.port, user_timeout_ms);
  if (wildcard && !sockets.ok()) sockets = ListenOnHost("0.0.0.0", address.port, user_timeout_ms);
  if (!sockets.ok()) {
    return Error{EADDRNOTAVAIL, "cannot listen for peers on " + address.ToString() +
                                    "; check peers.listen, and that the port is free (" +
                                    sockets.error().message + ")"};
  }
  std::unique_ptr<PeerListener> listener(new PeerListener(loop, address));
  listener->sockets_ = *std::move(sockets);
  return listener;
}

void PeerListener::StartAccepting(const TakeSocket& take) {
  for (const Fd& each : sockets_) {
    AcceptOnNewThread(each.get(), "a peer", [take, listener = each.get()](Fd socket) {
      take(listener, std::move(socket));
    });
  }
}

void PeerListener::TryConnecting(TrialCallback done) {
  waiting_for_next_.push_back(std::move(done));
  StartTrial();
}

void PeerListener::StartTrial() {
  if (waiting_for_next_.empty() || std::exchange(trying_, true)) return;
  trial_thread_.Submit(0, [this, waiting = std::exchange(waiting_for_next_, {})] {
    Result<std::string> outcome = "accepts peers on " + address_.ToString();
    for (const Fd& socket : sockets_) {
      const Status tried = ConnectAndAwaitResponse(socket.get());
      if (tried.ok()) continue;
      outcome = Error{tried.code(), "xrcmd does not answer on " + address_.ToString() + " (" +
                                        tried.error().message +
                                        "). See its log, and whether a firewall or another "
                                        "process has that port"};
      break;
    }
    loop_.Post([this, waiting, outcome] {
      for (const TrialCallback& done : waiting) done(outcome);
      trying_ = false;
      StartTrial();
    });
  });
}

}  // namespace xrcm::daemon
