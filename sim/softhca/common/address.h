// The fabric's addresses: GUIDs, GID and pkey tables, and where a packet with a given address
// vector arrives. Any thread may call these.

#ifndef SIM_SOFTHCA_COMMON_ADDRESS_H_
#define SIM_SOFTHCA_COMMON_ADDRESS_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <span>

#include "sim/softhca/common/layout.h"

namespace softhca {

// As on an adapter, the table is longer than its entries.
inline constexpr int kGidTableLength = 8;
inline constexpr int kRoceV2Ipv4GidIndex = 3;
inline constexpr uint8_t kRoceHopLimit = 64;

struct Gid {
  ibv_gid value;
  ibv_gid_type type;
};

// In network order.
uint64_t Guid(const DeviceRecord& device);

// Nothing for an empty entry. InfiniBand has one GID. RoCE has the link-local address as v1 and v2,
// then the IPv4 address as v1 and v2.
std::optional<Gid> GidAt(const FabricRecord& fabric, const DeviceRecord& device, int index);

std::span<const uint16_t> Pkeys(const FabricRecord& fabric);

bool IsIpv4(const ibv_gid& gid);
bool HasGid(const FabricRecord& fabric, const DeviceRecord& device, const ibv_gid& gid);

// The GID that librdmacm uses for a port, and the address vector that leads there.
ibv_gid RouteGid(const FabricRecord& fabric, const DeviceRecord& device);
ibv_ah_attr PathTo(const FabricRecord& fabric, const DeviceRecord& device);

// Whether packets pass between two ports.
bool Linked(const DeviceRecord& from, const DeviceRecord& to);

// Whether `path` is an address of `device`.
bool Addresses(const FabricRecord& fabric, const ibv_ah_attr& path, const DeviceRecord& device);

// The port that `path` leads to from `from`; null if its packets are dropped.
DeviceRecord* Route(FabricRecord& fabric, const DeviceRecord& from, const ibv_ah_attr& path);

// Whether a responder with the attributes `theirs` takes packets that `from` sends with `ours`.
bool Accepts(const FabricRecord& fabric, const DeviceRecord& from, const ibv_qp_attr& ours,
             const ibv_qp_attr& theirs);

}  // namespace softhca

#endif  // SIM_SOFTHCA_COMMON_ADDRESS_H_
