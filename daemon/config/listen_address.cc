#include "daemon/config/listen_address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/fd.h"
#include "base/try.h"

namespace xrcm::daemon {
namespace {

using Texts = std::vector<std::string>;

void AppendOnce(const sockaddr& address, Texts& texts) {
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  char text[NI_MAXHOST];
  if (getnameinfo(&address, size, text, sizeof(text), nullptr, 0, NI_NUMERICHOST) != 0) return;
  if (std::ranges::count(texts, std::string(text)) != 0) return;
  texts.emplace_back(text);
}

// An IPv6 address that is valid only on its link cannot be written as a peer's address.
bool CanBeDialled(const sockaddr& address) {
  if (address.sa_family != AF_INET6) return address.sa_family == AF_INET;
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

Result<Texts> AddressesOfInterface(const std::string& name) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return SystemError(errno, "list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(all, freeifaddrs);
  Texts texts;
  for (const ifaddrs* at = all; at != nullptr; at = at->ifa_next) {
    if (at->ifa_name == name && at->ifa_addr != nullptr && CanBeDialled(*at->ifa_addr)) {
      AppendOnce(*at->ifa_addr, texts);
    }
  }
  if (texts.empty()) return Error{EADDRNOTAVAIL, "the interface " + name + " has no IP address"};
  return texts;
}

Result<Texts> AddressesOfHost(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), nullptr, &hints, &found)) {
    return Error{EADDRNOTAVAIL, host + " is neither a network interface here nor a known host (" +
                                    gai_strerror(code) + ")"};
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Texts texts;
  for (const addrinfo* at = found; at != nullptr; at = at->ai_next) {
    const Fd trial(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!trial && errno != EAFNOSUPPORT) return SystemError(errno, "socket");
    if (trial && bind(trial.get(), at->ai_addr, at->ai_addrlen) == 0) {
      AppendOnce(*at->ai_addr, texts);
    }
  }
  if (texts.empty()) return Error{EADDRNOTAVAIL, host + " is not an address of this host"};
  return texts;
}

}  // namespace

bool IsWildcard(const std::string& host) { return host == "::" || host == "0.0.0.0"; }

Result<Texts> FindLocalAddresses(const std::string& host) {
  if (IsWildcard(host)) return Texts{host};
  XRCM_ASSIGN_OR_RETURN(Texts texts, if_nametoindex(host.c_str()) != 0 ? AddressesOfInterface(host)
                                                                       : AddressesOfHost(host));
  std::ranges::stable_partition(texts, [](auto& text) { return text.find(':') == text.npos; });
  return texts;
}

}  // namespace xrcm::daemon
