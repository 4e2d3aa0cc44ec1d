// The daemon's Prometheus metrics and the HTTP server that shows them. Any thread may call it; a
// scrape reads the last snapshot and never waits for the daemon's loop. No label names a job, a
// user or a peer, so the number of series is fixed.
#ifndef DAEMON_METRICS_METRICS_H_
#define DAEMON_METRICS_METRICS_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/config/address.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

struct MetricsSnapshot {
  struct Rail {
    std::string name;
    bool up = false;  // Its port is active and can do XRC.
    uint64_t receive_qps = 0;
    uint64_t max_qps = 0;                         // What the device states.
    uint64_t rate_mbps = 0;                       // 0 if the port states none.
    std::map<std::string, uint64_t> port_errors;  // By the counter's name, of a fixed list.
  };

  std::vector<Rail> rails;
  uint64_t adopted_qps = 0;
  uint64_t domains = 0;
  uint64_t clients = 0;
  uint64_t queues = 0;
  uint64_t connections = 0;
  uint64_t waiting_requests = 0;
  uint64_t peers_up = 0;
  uint64_t peers_down = 0;  // Wanted but not reached; a peer that no job needs is neither.
  bool draining = false;
};

class Metrics {
 public:
  // What failed. kAccept is the receiving side of a connect; kPeer is a stream to or from a peer.
  enum class Operation {
    kAttach,
    kReceiveQp,
    kPublish,
    kResolve,
    kConnect,
    kAccept,
    kPeer,
    kReload
  };

  Metrics();
  ~Metrics();

  // Serves /metrics at `address`, and no longer at the one before; nullopt stops serving. After a
  // failure the old address still serves. The server's threads inherit the caller's signal mask.
  Status Listen(const std::optional<Address>& address);

  void Update(MetricsSnapshot snapshot);
  // nullopt when there is no certificate.
  void SetCertificateExpiry(std::optional<std::chrono::system_clock::time_point> expiry);

  void ObserveConnect(std::chrono::nanoseconds latency);
  // `error` is an errno, which is folded into one of a few reasons.
  void CountFailure(Operation operation, int error);
  void CountRepair();
  void CountEviction();
  void CountQpWait();
  void CountRotation();
  void CountResolveCall();
  // At start-up, with the number of earlier daemons that used this store.
  void CountRestarts(uint64_t count = 1);

  // What a scrape would get.
  std::string Render() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_METRICS_METRICS_H_
