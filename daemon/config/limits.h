// The [timers] and [limits] tables of the configuration, with their defaults. Plain values.
#ifndef DAEMON_CONFIG_LIMITS_H_
#define DAEMON_CONFIG_LIMITS_H_

#include <chrono>
#include <cstdint>

#include "verbs_core/rail_spec.h"

namespace xrcm::daemon {

struct Timers {
  verbs::Timers qp;  // ack_timeout, retry_count, rnr_retry and min_rnr_timer.
  std::chrono::milliseconds max_wait{600000};  // The longest that any request waits.
  std::chrono::milliseconds rotation{1000};    // The delay before freeing released adopted QPs.
  std::chrono::milliseconds poll{1000};        // Adopted QPs get no events, so they are polled.
  std::chrono::milliseconds reconnect{1000};   // Between attempts to reach a peer.

  friend bool operator==(const Timers&, const Timers&) = default;
};

// Each is at least 1. A refusal names the limit by its key, which is the member's name.
struct Limits {
  uint32_t clients_per_user = 4096;
  uint32_t domains_per_user = 256;
  uint32_t queues_per_domain = 16384;
  uint32_t qps_per_domain = 131072;
  uint32_t qps_per_user = 262144;
  uint32_t waits_per_user = 262144;
  uint32_t events_per_client = 1024;
  uint32_t quarantine_per_domain = 1024;
  uint32_t sockets_per_user = 8192;
  uint32_t buffer_bytes_per_user = 1 << 30;

  friend bool operator==(const Limits&, const Limits&) = default;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_LIMITS_H_
