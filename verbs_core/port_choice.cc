#include "verbs_core/port_choice.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <memory>
#include <string_view>

#include "base/error.h"

namespace xrcm::verbs {
namespace {

constexpr uint16_t kFullMember = 0x8000;

bool SamePartition(uint16_t a, uint16_t b) { return ((a ^ b) & ~kFullMember) == 0; }

int Preference(const Ip& ip) { return IsIpv4(ip) ? 2 : IsLinkLocal(ip) ? 0 : 1; }

// An IPoIB link address (RFC 4391) is four bytes of flags and QP number, then a GID. It is longer
// than sll_addr is declared to be; getifaddrs allocates for that.
std::optional<Gid> GidOfLink(const sockaddr* address) {
  if (address == nullptr || address->sa_family != AF_PACKET) return std::nullopt;
  const auto* link = reinterpret_cast<const sockaddr_ll*>(address);
  Gid gid;
  if (link->sll_hatype != ARPHRD_INFINIBAND || link->sll_halen != 4 + gid.size()) {
    return std::nullopt;
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(address) + offsetof(sockaddr_ll, sll_addr);
  std::copy_n(bytes + 4, gid.size(), gid.begin());
  return gid;
}

std::optional<Ip> IpOf(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  if (address->sa_family == AF_INET) {
    return MapIpv4(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  }
  if (address->sa_family != AF_INET6) return std::nullopt;
  Ip ip;
  std::memcpy(ip.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, ip.size());
  return ip;
}

}  // namespace

std::optional<GidEntry> ChooseRoceGid(const std::vector<GidEntry>& table, const Subnet& subnet) {
  std::optional<GidEntry> best;
  for (const GidEntry& entry : table) {
    if (entry.type != IBV_GID_TYPE_ROCE_V2 || !subnet.Contains(entry.gid)) continue;
    if (!best || Preference(entry.gid) > Preference(best->gid)) best = entry;
  }
  return best;
}

std::optional<uint16_t> ChoosePkeyIndex(const std::vector<uint16_t>& table, uint16_t pkey) {
  if (SamePartition(pkey, 0)) return std::nullopt;  // Marks an empty entry.
  for (const int wanted : {pkey | kFullMember, pkey & ~kFullMember}) {
    const auto found = std::find(table.begin(), table.end(), wanted);
    if (found != table.end()) return found - table.begin();
  }
  return std::nullopt;
}

Result<std::vector<IpoibAddress>> ListIpoibAddresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    const int code = errno;
    return SystemError(code, "list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  std::map<std::string_view, IpoibAddress> links;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::optional<Gid> gid = GidOfLink(entry->ifa_addr);
    if (!gid || (entry->ifa_flags & IFF_UP) == 0) continue;
    // The broadcast group's GID carries the interface's pkey in its bytes 4 and 5.
    if (const std::optional<Gid> group = GidOfLink(entry->ifa_broadaddr)) {
      links[entry->ifa_name] = {*gid, static_cast<uint16_t>((*group)[4] << 8 | (*group)[5])};
    }
  }
  std::vector<IpoibAddress> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string_view label = entry->ifa_name;  // "ib0", or "ib0:1" for an alias.
    const auto link = links.find(label.substr(0, label.find(':')));
    const std::optional<Ip> ip = IpOf(entry->ifa_addr);
    if (ip && link != links.end()) addresses.push_back({link->second.gid, link->second.pkey, *ip});
  }
  return addresses;
}

std::optional<Ip> ChooseIpoibAddress(const std::vector<IpoibAddress>& addresses, const Gid& gid,
                                     uint16_t pkey, const Subnet& subnet) {
  std::optional<Ip> best;
  for (const auto& [link_gid, link_pkey, ip] : addresses) {
    // Only the GUID is compared: the interface can lag behind a new subnet prefix.
    const bool on_port = std::equal(gid.begin() + 8, gid.end(), link_gid.begin() + 8);
    if (!on_port || !SamePartition(pkey, link_pkey) || IsLinkLocal(ip) || !subnet.Contains(ip)) {
      continue;
    }
    if (!best || Preference(ip) > Preference(*best)) best = ip;
  }
  return best;
}

}  // namespace xrcm::verbs
