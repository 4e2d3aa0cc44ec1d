#include "verbs_core/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>

namespace xrcm::verbs {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

}  // namespace

bool IsIpv4(const Ip& ip) { return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), ip.begin()); }

bool IsLinkLocal(const Ip& ip) { return ip[0] == 0xfe && (ip[1] & 0xc0) == 0x80; }

Ip MapIpv4(const void* address) {
  Ip ip{};
  std::copy(kIpv4Prefix.begin(), kIpv4Prefix.end(), ip.begin());
  std::memcpy(&ip[kIpv4Prefix.size()], address, sizeof(in_addr));
  return ip;
}

std::string ToString(const Gid& gid) {
  char text[INET6_ADDRSTRLEN];
  return IsIpv4(gid) ? inet_ntop(AF_INET, &gid[kIpv4Prefix.size()], text, sizeof(text))
                     : inet_ntop(AF_INET6, gid.data(), text, sizeof(text));
}

bool Subnet::Contains(const Ip& ip) const {
  for (int bit = 0; bit < bits; ++bit) {
    if ((base[bit / 8] ^ ip[bit / 8]) & (0x80 >> bit % 8)) return false;
  }
  return true;
}

Result<Subnet> ParseSubnet(const std::string& text) {
  const Error bad{EINVAL, "expected a subnet such as 10.0.0.0/16 or fd00::/64"};
  const size_t slash = text.find('/');
  if (slash == std::string::npos || text.find('\0') != std::string::npos) return bad;

  uint8_t bits = 0;
  const char* end = text.data() + text.size();
  const auto [rest, problem] = std::from_chars(text.data() + slash + 1, end, bits);
  if (problem != std::errc() || rest != end) return bad;

  const std::string base = text.substr(0, slash);
  if (in_addr v4; inet_pton(AF_INET, base.c_str(), &v4) == 1 && bits <= 32) {
    return Subnet{MapIpv4(&v4), 96 + bits};
  }
  if (Ip v6; inet_pton(AF_INET6, base.c_str(), v6.data()) == 1 && bits <= 128) {
    return Subnet{v6, bits};
  }
  return bad;
}

}  // namespace xrcm::verbs
