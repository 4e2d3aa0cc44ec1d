// Adds the ports' network interfaces to getifaddrs, which is where a program learns a port's IP
// address: IPoIB on InfiniBand, and Ethernet on RoCE. They exist nowhere else, so no socket can use
// them.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "sim/softhca/common/address.h"
#include "sim/softhca/lib/node.h"

namespace softhca {
namespace {

// A sockaddr_ll with room for IPoIB's address (RFC 4391): flags and a QP number, then a GID.
struct alignas(sockaddr_in) IpoibLink {
  uint16_t family = AF_PACKET;
  uint16_t protocol = 0;
  int index = 0;
  uint16_t hardware = ARPHRD_INFINIBAND;
  uint8_t packet_type = 0;
  uint8_t length = 20;
  uint8_t qpn[4] = {};
  uint8_t gid[16] = {};
};

struct Interface {
  char name[IFNAMSIZ];
  IpoibLink link, broadcast_link;
  sockaddr_in address, netmask, broadcast;
  ifaddrs entries[2];
};

// An Ethernet interface is listed without its link address.
ifaddrs* Describe(const Node& node, const DeviceRecord& device, Interface& out, ifaddrs* next) {
  constexpr uint32_t kNetmask = 0xffff0000;
  constexpr unsigned kFlags = IFF_UP | IFF_RUNNING | IFF_BROADCAST | IFF_MULTICAST;
  const auto ipv4 = [](uint32_t ip) { return sockaddr_in{AF_INET, 0, {htonl(ip)}}; };
  const auto generic = [](auto& address) { return reinterpret_cast<sockaddr*>(&address); };
  const bool roce = node.arena.fabric().link == Link::kRoce;
  std::snprintf(out.name, sizeof(out.name), roce ? "softeth%d" : "softib%d", device.rail);
  std::memcpy(out.link.gid, GidAt(node.arena.fabric(), device, 0)->value.raw, sizeof(out.link.gid));
  // The broadcast group of the default partition.
  out.broadcast_link = {
      .qpn = {0, 0xff, 0xff, 0xff},
      .gid = {0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff}};
  out.address = ipv4(device.ip);
  out.netmask = ipv4(kNetmask);
  out.broadcast = ipv4(device.ip | ~kNetmask);
  out.entries[0] = {&out.entries[1],   out.name, kFlags,
                    generic(out.link), nullptr,  {generic(out.broadcast_link)}};
  out.entries[1] = {
      next, out.name, kFlags, generic(out.address), generic(out.netmask), {generic(out.broadcast)}};
  return &out.entries[roce ? 1 : 0];
}

// They are never freed, which suits glibc: its freeifaddrs frees only its own block.
ifaddrs* PortInterfaces() {
  struct List {
    std::array<Interface, kMaxRails> interfaces;
    ifaddrs* first;
  };
  std::string problem;
  Node* node = Node::Current(&problem);
  if (node == nullptr || !node->arena.fabric().ip) return nullptr;
  std::vector<std::pair<const DeviceRecord*, uint32_t>> ports;
  for (const Device* device : node->PresentDevices()) {
    ports.emplace_back(device->record, device->record->ip);
  }
  static std::mutex mutex;
  static auto& lists = *new std::map<decltype(ports), List>;
  const std::lock_guard lock(mutex);
  const auto [entry, fresh] = lists.try_emplace(ports);
  List& list = entry->second;
  for (size_t index = ports.size(); fresh && index-- > 0;) {
    list.first = Describe(*node, *ports[index].first, list.interfaces[index], list.first);
  }
  return list.first;
}

}  // namespace

extern "C" int getifaddrs(ifaddrs** list) noexcept {
  static const auto real = reinterpret_cast<int (*)(ifaddrs**)>(dlsym(RTLD_NEXT, "getifaddrs"));
  const int result = real(list);
  if (result != 0 || *list == nullptr) return result;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  last->ifa_next = PortInterfaces();
  return 0;
}

}  // namespace softhca
