// Carries packets to each peer once and in order, and does RDMA reads, whatever happens to the
// connection that a peer shares with its neighbours. It connects on first use, and holds what
// cannot be posted yet in a backlog for each peer. Used under the domain's lock.

#ifndef PROVIDER_TRANSPORT_H_
#define PROVIDER_TRANSPORT_H_

#include <unordered_map>

#include "provider/peer.h"
#include "provider/session.h"

namespace xrcm::ofi {

class Transport {
 public:
  // Called from Progress and TakeEvents only. They may submit.
  class Listener {
   public:
    // `rest` follows the header, and lasts for the call.
    virtual void OnPacket(Peer& peer, const Header& header, Bytes rest) = 0;
    // No answer is to be expected. Every packet that the peer sent before has been passed on.
    virtual void OnPeerFailed(Peer& peer, const Failure& failure) = 0;
    // Nothing will arrive any more.
    virtual void OnBroken(const Failure& failure) = 0;

   protected:
    ~Listener() = default;
  };

  Transport(Session& session, Listener& listener) : session_(session), listener_(listener) {}

  const Address& address() const { return session_.address(); }
  Peer& PeerAt(const Address& address);

  // Fills in a packet's source and sequence. A failure comes through OnEnded.
  void Submit(Transmission* transmission);
  // Ends with FI_ECANCELED one that has this context and has never been posted, if there is one.
  bool Cancel(const void* context);

  // False if nothing had happened.
  bool Progress();
  // Before a Progress. The application's polls leave the library's events to the attendant.
  void TakeEvents();

  // Set once the endpoint can do nothing more.
  const Failure& broken() const { return broken_; }
  // There is work that only another call of Progress will do, and that no event will announce.
  bool needs_progress() const { return !waiting_peers_.empty() || must_look_again_; }
  bool has_unfinished() const { return unfinished_ != 0; }

 private:
  Peer& PeerWithId(uint64_t id);

  void OnEvent(const xrcm_event& event);
  void OnReceived(const ibv_wc& wc);
  void OnCompleted(const xrcm_completion& completion);
  void End(Transmission* transmission, const Failure& failure);

  // These return 0, EAGAIN, or an errno that xrcm_last_error explains.
  int Reach(Peer& peer);
  int Post(Transmission* transmission);

  void Attend(Peer& peer);
  void AttendToWaitingPeers(bool drained);
  void PostBacklog(Peer& peer);
  void OnRefused(Peer& peer, int code);
  bool IsOutOfPatience(Peer& peer);
  void Fail(Peer& peer, int code, const std::string& reason);
  void FailForGood(Peer& peer, int code, const std::string& reason);
  void SetGone(Peer& peer);
  void FindGonePeers();
  void ReportFailure(Peer& peer);
  void Break(const Failure& failure);

  Session& session_;
  Listener& listener_;
  std::unordered_map<uint64_t, Peer> peers_;
  Peer* latest_peer_ = nullptr;
  List<Peer, &Peer::link> waiting_peers_;  // Those with a backlog, or a failure to report.
  size_t unfinished_ = 0;
  bool queue_is_low_ = false;
  bool missed_events_ = false;
  bool must_look_again_ = false;
  Failure broken_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_TRANSPORT_H_
