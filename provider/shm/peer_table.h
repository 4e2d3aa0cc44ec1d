// The local peers of one endpoint, and the handshake by which two endpoints come to share memory.
// The rail owns it, and uses it under the domain's lock. No call blocks.
//
//   dialler                               listener
//     |--- hello: its segment, a ring ------>|  starts to read its own ring
//     |<-- welcome: its segment, a ring -----|
//     |--- confirmation -------------------->|
//
// The dialler may write once it has confirmed, and the listener once it has read that. Until then
// either may hang up without harm. Afterwards, a closed socket means that the other side has ended.

#ifndef PROVIDER_SHM_PEER_TABLE_H_
#define PROVIDER_SHM_PEER_TABLE_H_

#include <memory>
#include <string>
#include <unordered_map>

#include "provider/shm/inbox.h"

namespace xrcm::ofi::shm {

class PeerTable {
 public:
  // What the table borrows of its endpoint.
  struct Self {
    uint64_t id;
    const uint64_t* private_id;  // For LocalPeer::id_address.
    std::string scope;           // Endpoints find each other only if they have the same.
    int segment_fd;
    Segment& segment;
    Inbox& inbox;
  };

  struct Events {
    bool woken = false;
    std::vector<LocalPeer*> ended;  // Read what is left in their rings, and call Retire.
  };

  explicit PeerTable(Self self) : self_(std::move(self)) {}
  Failure StartListening();

  // Readable when TakeEvents has something to do.
  int event_fd() const { return epoll_.get(); }
  Events TakeEvents();
  // Makes event_fd readable, as a peer's wake-up does.
  void WakeSelf() const;

  // A peer lasts from Hold to Drop, and otherwise for as long as its socket is open.
  LocalPeer& Hold(uint64_t id);
  void Drop(LocalPeer& peer);
  // Takes the next step of the handshake, if one is due.
  void Advance(LocalPeer& peer);
  // Marks the peer as gone, and frees what it had. That may destroy it.
  void Retire(LocalPeer& peer);
  // No peer may read this process's memory any more, and each is told that the endpoint has ended.
  void HangUpOnAll();
  bool has_hung_up() const { return has_hung_up_; }

  static std::string SocketName(const std::string& scope, uint64_t id);

 private:
  struct Message;

  LocalPeer& FindOrAdd(uint64_t id);
  void ForgetIfUnused(const LocalPeer& peer);
  bool Watch(int fd) const;
  void Unwatch(int fd) const;
  bool OpenListener();
  void CloseListener();

  void ConnectToSelf(LocalPeer& peer);
  void Dial(LocalPeer& peer);
  void AcceptCallers();
  void ReadHello(int fd);
  void ReadAnswer(LocalPeer& peer);
  void ReadWakeUps(LocalPeer& peer, Events& events);
  // These three return 0 or an errno.
  int Attach(LocalPeer& peer, Socket socket);
  int SendOffer(const LocalPeer& peer, uint32_t kind) const;
  static int TakeOffer(LocalPeer& peer, const Message& offer, const Fd& segment);
  void Detach(LocalPeer& peer);
  // Ends a handshake. It is tried again if `code` is transient.
  void Abandon(LocalPeer& peer, int code);

  const Self self_;
  bool has_hung_up_ = false;
  Fd epoll_;
  Fd own_events_;
  Socket listener_;
  std::unordered_map<int, Socket> callers_;  // Accepted, and yet to say hello.
  std::unordered_map<uint64_t, LocalPeer> peers_;
  std::unordered_map<int, LocalPeer*> peers_by_socket_;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_PEER_TABLE_H_
