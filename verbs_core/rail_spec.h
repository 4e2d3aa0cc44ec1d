// What the configuration says about a rail and about QP timers. Plain values, no verbs calls.
#ifndef VERBS_CORE_RAIL_SPEC_H_
#define VERBS_CORE_RAIL_SPEC_H_

#include <cstdint>
#include <optional>
#include <string>

namespace xrcm::verbs {

struct RailSpec {
  std::string name = "default";
  // Empty: the first device with a port that fits.
  std::string device;
  // 0: the first port that fits.
  uint8_t port = 0;
  // Empty, or a subnet (see ParseSubnet) that holds the port's GID or its IPoIB address.
  std::string gid_subnet;
  // Unset: the route's service level, or 0 where no route is resolved.
  std::optional<uint8_t> sl;
  uint8_t traffic_class = 0;
  // Unset: the first entry of the port's table. The membership bit is ignored.
  std::optional<uint16_t> pkey;
  // False: always address a peer by what its handshake says, without asking librdmacm.
  bool resolve_routes = true;

  friend bool operator==(const RailSpec&, const RailSpec&) = default;
};

// In the codes of ibv_modify_qp.
struct Timers {
  uint8_t ack_timeout = 14;    // 4.096 us * 2^14 = 67 ms a try.
  uint8_t retry_count = 7;     // With that timeout, a silent peer fails a request in 0.5 s.
  uint8_t rnr_retry = 7;       // 7 is for ever: an empty queue delays a message, never loses it.
  uint8_t min_rnr_timer = 12;  // 0.64 ms between those retries.

  friend bool operator==(const Timers&, const Timers&) = default;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_RAIL_SPEC_H_
