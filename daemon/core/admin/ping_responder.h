// This node's part in another node's ping: it opens a probe, an RC QP that the peer's Pinger reads
// from. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_PING_RESPONDER_H_
#define DAEMON_CORE_ADMIN_PING_RESPONDER_H_

#include <map>
#include <string>
#include <utility>

#include "daemon/core/peer_links.h"

namespace xrcm::daemon {

class PingResponder {
 public:
  // A probe is closed after this long even if the peer never says that its ping is over.
  static constexpr Time kProbeLifetime = std::chrono::seconds(60);

  PingResponder(Environment& env, PeerLinks& links) : env_(env), links_(links) {}

  void OnProbeRequest(const std::string& peer, const v1::ProbeRequest& request);

 private:
  using PingKey = std::pair<std::string, uint64_t>;  // The peer, and its id for the ping.
  struct Probe {
    uint64_t id = 0;
    TimerId expiry{};
  };

  void OnProbeOpened(const PingKey& ping, uint64_t probe, const v1::ProbeEnd& remote,
                     const Result<v1::ProbeEnd>& local);
  void SendProbeReply(const PingKey& ping, const Result<v1::ProbeEnd>& local);
  void CloseProbe(const PingKey& ping);

  Environment& env_;
  PeerLinks& links_;
  std::map<PingKey, Probe> probes_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_PING_RESPONDER_H_
