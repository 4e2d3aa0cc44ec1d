// The streams between this daemon and the others. Node owns it. Loop thread only.
//
// A link to a peer is two streams. This node dials the outbound one, which carries its requests and
// the peer's replies; the peer dials the inbound one. A node also has a link to itself, in memory,
// so that local connections follow the same rules as remote ones.
//
// A link that was needed once is redialled for ever, and a node that is dialled dials back. So a
// rebooted node gets in touch with every node that still holds receive QPs for it, and they learn
// that those QPs are no longer wanted.
#ifndef DAEMON_CORE_PEER_LINKS_H_
#define DAEMON_CORE_PEER_LINKS_H_

#include <deque>
#include <map>
#include <string>
#include <variant>

#include "daemon/core/tables/node_record.h"

namespace xrcm::daemon {

struct PeerLink {
  // The phase of the outbound stream.
  enum Phase { kIdle, kDialling, kUp, kDown };

  bool up() const { return phase == kUp; }
  // A link also counts as down while it is redialled after a failure.
  bool down() const { return phase == kDown || (phase == kDialling && failures > 0); }

  Phase phase = kIdle;
  StreamId outbound{};
  StreamId inbound{};
  Time since{};     // When it came up, or stopped being up or idle.
  TimerId timer{};  // The timeout of a dial, or the pause before the next.
  uint32_t failures = 0;
  std::string last_error;
  // From the peer's last `welcome`, which is its answer to this node's Hello.
  uint64_t incarnation = 0;
  std::string version;
  // The number of the last sync (see RequestSync) that was requested, and the last that the peer
  // has answered.
  uint64_t last_sync = 0;
  uint64_t synced = 0;
};

class PeerLinks {
 public:
  class Listener {
   public:
    // The outbound stream is new. Send again all that the peer should know.
    virtual void OnLinkUp(const std::string& peer) = 0;
    virtual void OnLinkDown(const std::string& peer) = 0;
    virtual void OnSynced(const std::string& peer) = 0;
    virtual void OnInboundClosed(const std::string& peer) = 0;
    // Any message after the Hello.
    virtual void OnPeerRequest(const std::string& peer, const v1::PeerRequest& message) = 0;
    // Any message but `welcome` and `synced`.
    virtual void OnPeerReply(const std::string& peer, const v1::PeerReply& message) = 0;

   protected:
    ~Listener() = default;
  };

  PeerLinks(Environment& env, const NodeRecord& record, Listener& listener)
      : env_(env), record_(record), listener_(listener) {}

  const std::map<std::string, PeerLink>& all() const { return links_; }
  const PeerLink& at(const std::string& peer) const { return links_.at(peer); }
  // Tells a user why the peer has not answered, and what to try.
  std::string ExplainSilence(const std::string& peer) const;

  // Dials the peer if the link is idle, or has been down for so long that redials are rare.
  void EnsureDialled(const std::string& peer);
  // Adds an idle link, for the next DialAll.
  void AddPeer(const std::string& peer) { links_.try_emplace(peer); }
  void DialAll();
  // Closes the streams of the peers that have left the configuration, and dials the others.
  void ApplySettings();

  // Calls EnsureDialled first. The message is dropped unless the link is up, so send it again from
  // Listener::OnLinkUp.
  void SendRequest(const std::string& peer, v1::PeerRequest message);
  // The message is dropped if the peer has no inbound stream.
  void SendReply(const std::string& peer, v1::PeerReply message);
  // A sync is a numbered round trip. Once PeerLink::synced has reached the returned number, all
  // that the peer had sent before it got the request has arrived.
  uint64_t RequestSync(const std::string& peer);
  void AnswerSync(const std::string& peer, uint64_t sync);
  // Closes the inbound stream of a peer that has broken the protocol.
  void RejectInbound(const std::string& peer, const char* why);

  void OnMessage(StreamId stream, const v1::PeerRequest& message);
  void OnMessage(StreamId stream, const v1::PeerReply& message);
  void OnStreamEnded(StreamId stream, const std::string& why);
  // Handles what the node has sent to itself, and what it sends in response.
  void DeliverOwnMessages();

 private:
  v1::Hello MakeHello() const;
  void SetPhase(PeerLink& link, PeerLink::Phase phase);
  void Dial(const std::string& peer);
  void OnHello(StreamId stream, const v1::Hello& hello);
  void OnWelcome(const std::string& peer, const v1::Hello& welcome);
  void SendWelcome(const std::string& peer);
  void SendSync(const std::string& peer);
  void FailOutbound(const std::string& peer, const std::string& why);
  void CloseInbound(const std::string& peer);
  void CloseStream(StreamId& stream);

  Environment& env_;
  const NodeRecord& record_;
  Listener& listener_;
  std::map<std::string, PeerLink> links_;
  std::map<StreamId, std::string> peer_by_stream_;
  uint64_t dials_ = 0;
  std::deque<std::variant<v1::PeerRequest, v1::PeerReply>> own_messages_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_PEER_LINKS_H_
