#include "daemon/config/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>

#include "base/escape.h"
#include "base/try.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kMaxHostName = 253;  // The limit of DNS.

bool IsNumeric(int family, const std::string& host) {
  in6_addr unused;
  return host.find('\0') == host.npos && inet_pton(family, host.c_str(), &unused) == 1;
}

bool IsHostName(const std::string& host) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  // Digits and dots alone are a mistyped IPv4 address, or a port without its host.
  return host.size() <= kMaxHostName && host.find_first_not_of("0123456789.") != host.npos &&
         std::isalnum(static_cast<unsigned char>(host[0])) != 0 &&
         std::ranges::all_of(host, allowed);
}

}  // namespace

std::string Address::ToString() const {
  return (host.find(':') == host.npos ? host : "[" + host + "]") + ":" + std::to_string(port);
}

Result<std::string> ParseHost(std::string_view text) {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  std::string host(bracketed ? text.substr(1, text.size() - 2) : text);
  if (IsNumeric(AF_INET6, host)) return host;
  if (!bracketed && (IsNumeric(AF_INET, host) || IsHostName(host))) return host;
  return Error{EINVAL, Quote(text) + " is not a host name or an IP address"};
}

Result<Address> ParseAddress(std::string_view text, uint16_t default_port) {
  const size_t colon = text.rfind(':');
  Address address{.port = default_port};
  if (colon != text.npos && !text.ends_with(']')) {
    if (text.find(':') != colon && !text.starts_with('[')) {
      return Error{EINVAL, Quote(text) + " has several colons; write IPv6 as \"[fd00::1]:7473\""};
    }
    const std::string_view digits = text.substr(colon + 1);
    const char* end = digits.data() + digits.size();
    const auto parsed = std::from_chars(digits.data(), end, address.port);
    if (parsed.ec != std::errc() || parsed.ptr != end || address.port == 0) {
      return Error{EINVAL, Quote(digits) + " is not a port from 1 to 65535"};
    }
    if (colon == 0) {
      return Error{EINVAL, Quote(text) + " has no host; \"[::]\" stands for every address"};
    }
    text = text.substr(0, colon);
  }
  XRCM_ASSIGN_OR_RETURN(address.host, ParseHost(text));
  return address;
}

}  // namespace xrcm::daemon
