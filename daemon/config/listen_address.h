// What the host of an address to listen on means on this node. Besides a host name or an IP
// address, it may be the name of a network interface. Any thread; these may wait for DNS.
#ifndef DAEMON_CONFIG_LISTEN_ADDRESS_H_
#define DAEMON_CONFIG_LISTEN_ADDRESS_H_

#include <string>
#include <vector>

#include "xrcm/result.h"

namespace xrcm::daemon {

bool IsWildcard(const std::string& host);

// The IP addresses of this node that `host` stands for, as text, IPv4 first. A wildcard stands for
// itself. If there are none, the error says why.
Result<std::vector<std::string>> FindLocalAddresses(const std::string& host);

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_LISTEN_ADDRESS_H_
