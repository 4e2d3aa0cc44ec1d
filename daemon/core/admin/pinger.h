// Runs `xrcctl peer ping`: a round trip on the control network, and then an RDMA read over the
// fabric between two probes, which are short-lived RC QPs. The other end is the peer's
// PingResponder. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_PINGER_H_
#define DAEMON_CORE_ADMIN_PINGER_H_

#include <map>
#include <string>

#include "daemon/core/peer_links.h"

namespace xrcm::daemon {

class Pinger {
 public:
  Pinger(Environment& env, PeerLinks& links) : env_(env), links_(links) {}

  void PingPeer(const Call& call, const v1::PingPeerRequest& request);
  // Call it after the peer has answered a sync (see PeerLinks::RequestSync), or its link has gone
  // down.
  void AdvancePings(const std::string& peer);
  void OnProbeReply(const std::string& peer, const v1::ProbeReply& reply);

 private:
  struct Ping {
    // In this order: a sync with the peer, this node's probe, the peer's probe, the RDMA read.
    enum Step { kControl, kLocalQp, kRemoteQp, kFabric };

    // In kLocalQp and kFabric, the ping waits for a job on the local device instead.
    bool waits_for_peer() const { return step == kControl || step == kRemoteQp; }
    bool answered() const { return call.id == CallId{}; }

    Step step = kControl;
    Call call;
    std::string node;
    std::string rail;
    Time deadline{};
    Time step_started{};
    uint64_t sync = 0;
    v1::PingPeerReply reply;
    TimerId timeout{};
  };

  void OnProbeOpened(uint64_t id, const Result<v1::ProbeEnd>& end);
  void OnTimeout(uint64_t id);
  void RecordStep(Ping& ping, bool ok, const std::string& detail);
  void PassStep(Ping& ping, const std::string& detail);
  void AnswerPing(Ping& ping, bool ok, const std::string& detail);
  void EndPing(uint64_t id, bool ok, const std::string& detail);
  // If `end` is null, the request tells the peer to close its probe.
  void SendProbeRequest(uint64_t id, const Ping& ping, const v1::ProbeEnd* end);
  std::string ExplainNoAnswer(const std::string& peer) const;

  Environment& env_;
  PeerLinks& links_;
  std::map<uint64_t, Ping> pings_;  // By the id of the ping's probe.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_PINGER_H_
