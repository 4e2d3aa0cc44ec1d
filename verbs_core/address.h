// GIDs, IP addresses and subnets. Plain values, no verbs calls.
#ifndef VERBS_CORE_ADDRESS_H_
#define VERBS_CORE_ADDRESS_H_

#include <array>
#include <cstdint>
#include <string>

#include "xrcm/result.h"

namespace xrcm::verbs {

// Both in network order. An IPv4 address is held as ::ffff:a.b.c.d, which is its RoCE v2 GID too.
using Gid = std::array<uint8_t, 16>;
using Ip = std::array<uint8_t, 16>;

bool IsIpv4(const Ip& ip);
bool IsLinkLocal(const Ip& ip);
// Writes the four bytes at `address` in the mapped form.
Ip MapIpv4(const void* address);
// "10.0.1.3" or "fe80::2:c903:1:2".
std::string ToString(const Gid& gid);

struct Subnet {
  Ip base{};
  int bits = 0;  // Of the 128; the default holds every address.

  bool Contains(const Ip& ip) const;
};

// Reads "10.0.0.0/16" or "fd00::/64". EINVAL for anything else.
Result<Subnet> ParseSubnet(const std::string& text);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_ADDRESS_H_
