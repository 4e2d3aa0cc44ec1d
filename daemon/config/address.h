// A TCP address as the configuration writes it: "host:port", "10.0.0.1:port" or "[::1]:port".
#ifndef DAEMON_CONFIG_ADDRESS_H_
#define DAEMON_CONFIG_ADDRESS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "xrcm/result.h"

namespace xrcm::daemon {

struct Address {
  std::string host;  // A name or a numeric address, without brackets: what getaddrinfo takes.
  uint16_t port = 0;

  // "host:port", with brackets round an IPv6 address: what gRPC takes.
  std::string ToString() const;

  friend bool operator==(const Address&, const Address&) = default;
};

// A host alone, which may be an IPv6 address with or without brackets. Resolves nothing.
Result<std::string> ParseHost(std::string_view text);

// A host and an optional port. Resolves nothing.
Result<Address> ParseAddress(std::string_view text, uint16_t default_port);

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_ADDRESS_H_
