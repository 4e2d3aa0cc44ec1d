// Adds the node's IPoIB interfaces to getifaddrs, which is where a program learns the IP address of
// an InfiniBand port. They exist nowhere else: no socket can use them.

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

void Describe(const Node& node, const DeviceRecord& device, Interface& out, ifaddrs* next) {
  constexpr uint32_t kNetmask = 0xffff0000;
  constexpr unsigned kFlags = IFF_UP | IFF_RUNNING | IFF_BROADCAST | IFF_MULTICAST;
  const auto ipv4 = [](uint32_t ip) { return sockaddr_in{AF_INET, 0, {htonl(ip)}}; };
  const auto generic = [](auto& address) { return reinterpret_cast<sockaddr*>(&address); };
  std::snprintf(out.name, sizeof(out.name), "softib%d", device.rail);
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
}

// They are never freed, which suits glibc: its freeifaddrs frees only its own block.
ifaddrs* IpoibInterfaces() {
  std::string problem;
  Node* node = Node::Current(&problem);
  if (node == nullptr || !node->arena.fabric().ip ||
      node->arena.fabric().link != Link::kInfiniBand) {
    return nullptr;
  }
  const std::vector<Device*> devices = node->PresentDevices();
  if (devices.empty()) return nullptr;
  static std::mutex mutex;
  static auto& lists = *new std::map<std::vector<Device*>, std::array<Interface, kMaxRails>>;
  const std::lock_guard lock(mutex);
  const auto [entry, fresh] = lists.try_emplace(devices);
  auto& interfaces = entry->second;
  for (size_t index = 0; fresh && index < devices.size(); ++index) {
    Describe(*node, *devices[index]->record, interfaces[index],
             index + 1 < devices.size() ? interfaces[index + 1].entries : nullptr);
  }
  return interfaces[0].entries;
}

}  // namespace

extern "C" int getifaddrs(ifaddrs** list) noexcept {
  static const auto real = reinterpret_cast<int (*)(ifaddrs**)>(dlsym(RTLD_NEXT, "getifaddrs"));
  const int result = real(list);
  if (result != 0 || *list == nullptr) return result;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  last->ifa_next = IpoibInterfaces();
  return 0;
}

}  // namespace softhca
