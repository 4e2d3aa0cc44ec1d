#include "provider/api/node_and_service.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <charconv>
#include <climits>
#include <memory>

#include "base/escape.h"
#include "base/hostlist.h"

namespace xrcm::ofi {
namespace {

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null if it fails. It asks no name server.
AddressList ParseSocketAddress(const char* host, const char* service) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST};
  addrinfo* found = nullptr;
  return {getaddrinfo(host, service, &hints, &found) == 0 ? found : nullptr, freeaddrinfo};
}

std::optional<size_t> ParseNumber(std::string_view text) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// A number, or a name from /etc/services.
std::optional<uint32_t> ParseService(const std::string& service) {
  if (service.empty()) return 0;
  if (service.find_first_not_of("+- 0123456789") == service.npos) {
    const std::optional<size_t> number = ParseNumber(service);
    return number && *number <= Address::kLastService ? std::optional<uint32_t>(*number)
                                                      : std::nullopt;
  }
  const AddressList found = ParseSocketAddress("127.0.0.1", service.c_str());
  if (!found) return std::nullopt;
  return ntohs(reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_port);
}

// The bytes of an IPv4 or IPv6 address. Empty for any other.
std::string_view BytesOfIp(const sockaddr* ip) {
  if (ip == nullptr || (ip->sa_family != AF_INET && ip->sa_family != AF_INET6)) return {};
  const auto* const v4 = &reinterpret_cast<const sockaddr_in*>(ip)->sin_addr;
  const auto* const v6 = &reinterpret_cast<const sockaddr_in6*>(ip)->sin6_addr;
  if (ip->sa_family == AF_INET) return {reinterpret_cast<const char*>(v4), sizeof(*v4)};
  return {reinterpret_cast<const char*>(v6), sizeof(*v6)};
}

// The wildcard, a loopback address, or that of one of this host's interfaces.
bool IsIpOfThisHost(const sockaddr* ip) {
  const std::string_view bytes = BytesOfIp(ip);
  if (bytes.find_first_not_of('\0') == bytes.npos) return true;
  if (ip->sa_family == AF_INET ? bytes.front() == IN_LOOPBACKNET
                               : std::memcmp(bytes.data(), &in6addr_loopback, bytes.size()) == 0) {
    return true;
  }
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return false;
  const ifaddrs* each = interfaces;
  while (each != nullptr && BytesOfIp(each->ifa_addr) != bytes) each = each->ifa_next;
  const bool found = each != nullptr;
  freeifaddrs(interfaces);
  return found;
}

std::string UpToFirstDot(const std::string& host) { return host.substr(0, host.find('.')); }

bool IsNameOfThisHost(const std::string& host) {
  char own[HOST_NAME_MAX + 1] = {};
  if (host.empty() || UpToFirstDot(host) == "localhost") return true;
  return gethostname(own, HOST_NAME_MAX) == 0 && (host == own || host == UpToFirstDot(own));
}

// Empty if the host is an IP address that has no name.
std::string FindNodeName(std::string host, const std::string& own_node) {
  if (const AddressList ip = ParseSocketAddress(host.c_str(), nullptr)) {
    if (IsIpOfThisHost(ip->ai_addr)) return own_node;
    char name[NI_MAXHOST];
    if (getnameinfo(ip->ai_addr, ip->ai_addrlen, name, sizeof(name), nullptr, 0, NI_NAMEREQD) !=
        0) {
      return {};
    }
    host = name;
  }
  if (IsNameOfThisHost(host)) return own_node;
  // A node's name is its host name up to the first dot, unless the cluster's names have dots.
  return own_node.find('.') == own_node.npos ? UpToFirstDot(host) : host;
}

std::optional<std::string> AdvanceNode(const std::string& node, size_t places) {
  if (places == 0) return node;
  for (const int family : {AF_INET, AF_INET6}) {
    uint8_t bytes[sizeof(in6_addr)];
    if (inet_pton(family, node.c_str(), bytes) != 1) continue;
    size_t carry = places;
    for (size_t i = family == AF_INET ? sizeof(in_addr) : sizeof(in6_addr); i-- > 0; carry >>= 8) {
      bytes[i] = static_cast<uint8_t>(carry += bytes[i]);
    }
    char text[INET6_ADDRSTRLEN];
    if (carry != 0) return std::nullopt;
    return inet_ntop(family, bytes, text, sizeof(text));
  }
  const size_t prefix = node.find_last_not_of("0123456789") + 1;
  const std::optional<size_t> first = ParseNumber(std::string_view(node).substr(prefix));
  if (!first) return std::nullopt;
  std::string digits = std::to_string(*first + places);
  const size_t width = node.size() - prefix;
  if (digits.size() < width) digits.insert(0, width - digits.size(), '0');
  return node.substr(0, prefix) + digits;
}

}  // namespace

NodeAndService::NodeAndService(const char* given_node, const char* given_service)
    : node(given_node != nullptr ? given_node : ""),
      service(given_service != nullptr ? given_service : "") {
  constexpr std::string_view kAfterScheme = "://";
  const size_t scheme = node.find(kAfterScheme);
  if (scheme == node.npos || given_service != nullptr) return;
  node.erase(0, scheme + kAfterScheme.size());
  node = node.substr(0, node.find_first_of("/?"));
  // An IPv6 address is in brackets.
  if (const size_t colon = node.find_last_of(":]"); colon != node.npos && node[colon] == ':') {
    service = node.substr(colon + 1);
    node.resize(colon);
  }
  if (node.starts_with('[') && node.ends_with(']')) node = node.substr(1, node.size() - 2);
}

Failure NodeAndService::Resolve(const Address& own, Address& out) const {
  const std::optional<uint32_t> number = ParseService(service);
  if (!number) {
    return {FI_EINVAL, "the service " + Quote(service) +
                           " is neither a number up to 65535 nor a name in /etc/services"};
  }
  const std::string name = FindNodeName(node, own.node_name());
  if (name.empty()) {
    return {FI_EADDRNOTAVAIL, "the address " + Quote(node) + " has no host name; name the node"};
  }
  out = {.rank = *number, .version = own.version};
  if (!CheckNodeName(name) || !out.SetNodeName(name)) {
    return {FI_EINVAL, Quote(node) + " is not a node's name, a host name or an IP address"};
  }
  if (out.has_service()) out = out.ServiceName();
  return {};
}

std::optional<NodeAndService> NodeAndService::Advance(size_t nodes, size_t services) const {
  const std::optional<std::string> later_node = AdvanceNode(node, nodes);
  if (!later_node) return std::nullopt;
  NodeAndService later = *this;
  later.node = *later_node;
  // Resolve refuses a service that is bad, or too high.
  if (const uint32_t first = ParseService(service).value_or(0); first != 0) {
    later.service = std::to_string(first + services);
  }
  return later;
}

Failure CheckSource(const Address& source, const Address& own) {
  if (source.node_name() != own.node_name()) {
    return {FI_EADDRNOTAVAIL, source.ToString() + " is not on this node, " + own.node_name()};
  }
  if (source.rank <= Address::kLastService) return {};
  return {FI_EADDRNOTAVAIL, source.ToString() + " has a rank that only the daemon gives out"};
}

}  // namespace xrcm::ofi
