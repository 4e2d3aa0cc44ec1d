#include "provider/shm/peer_table.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "provider/common/log.h"

namespace xrcm::ofi::shm {
namespace {

using State = LocalPeer::State;

// Message::kind.
constexpr uint32_t kHello = 1;
constexpr uint32_t kWelcome = 2;
constexpr uint32_t kConfirmation = 3;
constexpr uint32_t kDialAgain = 4;  // To refuse for good, a listener just hangs up.

// With these pauses, the dials take 10 s in all.
constexpr int kMaxDials = 140;
constexpr std::chrono::milliseconds kPauseAddedPerDial(1);

// A peer that is stopped must not cost each of the application's polls a system call.
constexpr std::chrono::microseconds kPauseBetweenLooks(100);

constexpr int kEventsPerCall = 64;

// The application needs descriptors too, and so does the adapter, which serves the peers that are
// refused here. The kernel gives out the lowest free number.
bool LeavesEnoughDescriptors(int fd) {
  rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) != 0 || static_cast<rlim_t>(fd) < limit.rlim_cur / 4 * 3;
}

// Linux lets a user have only `ulimit -n` descriptors on their way through sockets, in all its
// processes together. The first all-to-all of a large node reaches that, and it can also fill a
// listener's queue, which gives EAGAIN.
bool IsTransient(int code) { return code == ETOOMANYREFS || code == EAGAIN || code == EALREADY; }

}  // namespace

struct PeerTable::Message {
  uint32_t kind = 0;
  // The rest is for a hello or a welcome, which are *offers* and come with the sender's segment.
  uint32_t ring = 0;  // Where in that segment the receiver is to write.
  uint64_t id = 0;
  uint64_t id_address = 0;

  int SendOn(const Socket& socket, int passed_fd = -1) const {
    return socket.Send({reinterpret_cast<const char*>(this), sizeof(*this)}, passed_fd);
  }
  // False if nothing has come yet. The kind is 0 if the socket has closed, or for a wrong size.
  bool ReceiveFrom(const Socket& socket, Fd& passed_fd) {
    const ssize_t size = socket.Receive({reinterpret_cast<char*>(this), sizeof(*this)}, passed_fd);
    if (size != sizeof(*this)) kind = 0;
    return size >= 0;
  }
};

std::string PeerTable::SocketName(const std::string& scope, uint64_t id) {
  return "xrcm-shm/" + std::to_string(kProtocolVersion) + "/" +
         std::to_string(std::hash<std::string>()(scope)) + "/" + std::to_string(id);
}

Failure PeerTable::StartListening() {
  epoll_.Reset(epoll_create1(EPOLL_CLOEXEC));
  if (epoll_) own_events_.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (own_events_ && Watch(own_events_.get()) && OpenListener()) return {};
  return FromErrno(errno, "cannot listen for the node's other endpoints");
}

bool PeerTable::OpenListener() {
  Socket listener = Socket::Listen(SocketName(self_.scope, self_.id));
  if (!listener || !Watch(listener.fd())) return false;
  listener_ = std::move(listener);
  return true;
}

void PeerTable::CloseListener() {
  if (listener_) Unwatch(listener_.fd());
  listener_ = {};
}

bool PeerTable::Watch(int fd) const {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

// Closing is not enough while a child that has just been forked still has a copy.
void PeerTable::Unwatch(int fd) const { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

void PeerTable::WakeSelf() const { eventfd_write(own_events_.get(), 1); }

// A peer's life.

LocalPeer& PeerTable::FindOrAdd(uint64_t id) {
  LocalPeer& peer = peers_[id];
  peer.id = id;
  return peer;
}

LocalPeer& PeerTable::Hold(uint64_t id) {
  LocalPeer& peer = FindOrAdd(id);
  ++peer.routes;
  return peer;
}

void PeerTable::Drop(LocalPeer& peer) {
  --peer.routes;
  ForgetIfUnused(peer);
}

void PeerTable::ForgetIfUnused(const LocalPeer& peer) {
  if (peer.routes == 0 && !peer.own_ring) peers_.erase(uint64_t{peer.id});
}

int PeerTable::Attach(LocalPeer& peer, Socket socket) {
  if (!LeavesEnoughDescriptors(socket.fd())) return EMFILE;
  if (!self_.inbox.Add(peer)) return EUSERS;
  peer.pid = socket.peer_pid();
  peer.socket = std::move(socket);
  peers_by_socket_[peer.socket.fd()] = &peer;
  return Watch(peer.socket.fd()) ? 0 : errno;
}

void PeerTable::Detach(LocalPeer& peer) {
  if (peer.socket) {
    Unwatch(peer.socket.fd());
    peers_by_socket_.erase(peer.socket.fd());
  }
  self_.inbox.Remove(peer);
  peer.socket = {};
  peer.segment = nullptr;
  peer.mapping = nullptr;
}

void PeerTable::Abandon(LocalPeer& peer, int code) {
  Detach(peer);
  if (IsTransient(code) && ++peer.dials < kMaxDials) {
    peer.state = State::kIdle;
    peer.next_step = std::chrono::steady_clock::now() + peer.dials * kPauseAddedPerDial;
    return;
  }
  peer.state = State::kUnreachable;
  peer.failure = FromErrno(code, "cannot share memory with it");
}

void PeerTable::Retire(LocalPeer& peer) {
  Detach(peer);
  peer.state = State::kGone;
  ForgetIfUnused(peer);
}

void PeerTable::HangUpOnAll() {
  if (std::exchange(has_hung_up_, true)) return;
  CloseListener();
  for (const auto& [fd, socket] : callers_) Unwatch(fd);
  callers_.clear();
  for (auto& [id, peer] : peers_) {
    peer.HangUp();
    if (peer.state != State::kDialled) continue;
    Detach(peer);
    peer.state = State::kIdle;
  }
  self_.segment.wake_up = kClosed;
}

// The handshake.

void PeerTable::Advance(LocalPeer& peer) {
  if (peer.state != State::kIdle && !peer.is_in_handshake()) return;
  if (has_hung_up_) return Abandon(peer, ESHUTDOWN);
  if (peer.id == self_.id) return ConnectToSelf(peer);
  const auto now = std::chrono::steady_clock::now();
  if (now < peer.next_step) return;
  peer.next_step = now + kPauseBetweenLooks;
  peer.state == State::kIdle ? Dial(peer) : ReadAnswer(peer);
}

void PeerTable::ConnectToSelf(LocalPeer& peer) {
  if (!self_.inbox.Add(peer)) return Abandon(peer, EUSERS);
  peer.segment = &self_.segment;
  peer.out = RingWriter(peer.in.ring());
  peer.doorbell_bit = DoorbellBit(peer.own_ring.value_or(0));
  peer.own_event_fd = own_events_.get();
  peer.pid = getpid();
  peer.id_address = reinterpret_cast<uintptr_t>(self_.private_id);
  peer.state = State::kOpen;
}

int PeerTable::SendOffer(const LocalPeer& peer, uint32_t kind) const {
  const Message offer = {kind, peer.own_ring.value_or(kMaxPeers), self_.id,
                         reinterpret_cast<uintptr_t>(self_.private_id)};
  return offer.SendOn(peer.socket, self_.segment_fd);
}

int PeerTable::TakeOffer(LocalPeer& peer, const Message& offer, const Fd& segment) {
  if (offer.id != peer.id || offer.ring >= kMaxPeers) return EPROTO;
  // The kernel drops a descriptor for which this process has no room.
  if (!segment) return EMFILE;
  peer.mapping = MapSegment(segment.get());
  if (!peer.mapping) return errno;
  peer.segment = peer.mapping.get();
  peer.out = RingWriter(peer.segment->rings[offer.ring]);
  peer.doorbell_bit = DoorbellBit(offer.ring);
  peer.id_address = offer.id_address;
  return 0;
}

void PeerTable::Dial(LocalPeer& peer) {
  Socket socket = Socket::Dial(SocketName(self_.scope, peer.id));
  int code = socket ? Attach(peer, std::move(socket)) : errno;
  if (code == 0) code = SendOffer(peer, kHello);
  if (code != 0) return Abandon(peer, code);
  peer.state = State::kDialled;
}

void PeerTable::AcceptCallers() {
  for (int i = 0; i < kEventsPerCall; ++i) {
    Socket socket = listener_.Accept();
    if (socket) {
      const int fd = socket.fd();
      if (!LeavesEnoughDescriptors(fd) || !Watch(fd)) continue;
      callers_.emplace(fd, std::move(socket));
      ReadHello(fd);
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != EACCES && errno != ECONNABORTED) {
      // Out of descriptors, say. Closing the listener is the one way left to refuse the callers.
      FI_WARN(&provider, FI_LOG_EP_CTRL, "cannot accept a local peer: %s\n", fi_strerror(errno));
      CloseListener();
      OpenListener();
      return;
    }
  }
}

void PeerTable::ReadHello(int fd) {
  Message hello;
  Fd segment;
  if (!hello.ReceiveFrom(callers_.at(fd), segment)) return;
  Unwatch(fd);
  Socket socket = std::move(callers_.extract(fd).mapped());
  if (hello.kind != kHello || hello.id == self_.id) return;

  LocalPeer& peer = FindOrAdd(hello.id);
  if (peer.state == State::kOpen || peer.has_ended()) return;
  // When two dial each other at once, the call of the higher id stands.
  if (peer.state == State::kWelcomed || (peer.state == State::kDialled && self_.id > peer.id)) {
    Message{kDialAgain}.SendOn(socket);
    return;
  }
  Detach(peer);
  int code = Attach(peer, std::move(socket));
  if (code == 0) code = TakeOffer(peer, hello, segment);
  if (code == 0) code = SendOffer(peer, kWelcome);
  if (code == 0) {
    peer.state = State::kWelcomed;
    return;
  }
  if (IsTransient(code)) Message{kDialAgain}.SendOn(peer.socket);
  // If the caller has hung up, a dial of our own may still work.
  Abandon(peer, code == EPIPE ? EALREADY : code);
  ForgetIfUnused(peer);
}

void PeerTable::ReadAnswer(LocalPeer& peer) {
  Message answer;
  Fd segment;
  if (!answer.ReceiveFrom(peer.socket, segment)) return;
  int code = 0;
  if (peer.state == State::kWelcomed) {
    code = answer.kind == kConfirmation ? 0 : EALREADY;
  } else if (answer.kind == kWelcome) {
    code = TakeOffer(peer, answer, segment);
    if (code == 0) code = Message{kConfirmation}.SendOn(peer.socket);
  } else {
    code = answer.kind == kDialAgain ? EALREADY : ECONNREFUSED;
  }
  if (code != 0) return Abandon(peer, code);
  peer.state = State::kOpen;
}

// Events.

PeerTable::Events PeerTable::TakeEvents() {
  Events events;
  epoll_event ready[kEventsPerCall];
  const int count = epoll_wait(epoll_.get(), ready, kEventsPerCall, 0);
  for (const epoll_event& event : std::span(ready, std::max(count, 0))) {
    // An earlier event may have closed this descriptor, and reused its number. No read blocks.
    const int fd = event.data.fd;
    if (eventfd_t wakes = 0; fd == own_events_.get()) {
      events.woken |= eventfd_read(fd, &wakes) == 0;
    } else if (fd == listener_.fd()) {
      AcceptCallers();
    } else if (callers_.contains(fd)) {
      ReadHello(fd);
    } else if (const auto found = peers_by_socket_.find(fd); found != peers_by_socket_.end()) {
      LocalPeer& peer = *found->second;
      if (peer.is_in_handshake()) ReadAnswer(peer);
      if (peer.socket && !peer.is_in_handshake()) ReadWakeUps(peer, events);
      ForgetIfUnused(peer);
    }
  }
  return events;
}

void PeerTable::ReadWakeUps(LocalPeer& peer, Events& events) {
  for (int i = 0; i < kEventsPerCall; ++i) {
    char byte[1];
    Fd unexpected;
    const ssize_t size = peer.socket.Receive(byte, unexpected);
    if (size == 0) events.ended.push_back(&peer);
    if (size <= 0) return;
    events.woken = true;
  }
}

}  // namespace xrcm::ofi::shm
