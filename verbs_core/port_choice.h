// The rules by which port.h picks from a port's tables. Any thread; no verbs calls.
#ifndef VERBS_CORE_PORT_CHOICE_H_
#define VERBS_CORE_PORT_CHOICE_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "verbs_core/address.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

struct GidEntry {
  uint8_t index = 0;
  ibv_gid_type type = IBV_GID_TYPE_IB;
  Gid gid{};
};

// A RoCE v2 entry in `subnet`: IPv4 before global IPv6 before link-local, and then the first, so
// that nodes whose tables differ in order still agree.
std::optional<GidEntry> ChooseRoceGid(const std::vector<GidEntry>& table, const Subnet& subnet);

// The entry for the partition of `pkey`, as a full member if the port is both kinds.
std::optional<uint16_t> ChoosePkeyIndex(const std::vector<uint16_t>& table, uint16_t pkey);

struct IpoibAddress {
  Gid gid{};
  uint16_t pkey = 0;
  Ip ip{};
};

// The addresses of the IPoIB interfaces that are up.
Result<std::vector<IpoibAddress>> ListIpoibAddresses();

// An address in `subnet` on this port and partition, IPv4 first. Link-local ones do not count.
std::optional<Ip> ChooseIpoibAddress(const std::vector<IpoibAddress>& addresses, const Gid& gid,
                                     uint16_t pkey, const Subnet& subnet);

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_PORT_CHOICE_H_
