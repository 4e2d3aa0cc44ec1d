#include "sim/softhca/common/address.h"

#include <endian.h>

#include <cstring>

namespace softhca {
namespace {

constexpr uint64_t kLinkLocalPrefix = 0xfe80'0000'0000'0000;
constexpr uint64_t kIpv4Marker = 0xffff;

bool Equal(const ibv_gid& a, const ibv_gid& b) { return std::memcmp(a.raw, b.raw, sizeof(a)) == 0; }

}  // namespace

uint64_t Guid(const DeviceRecord& device) {
  // Locally administered, so that it is no vendor's.
  return htobe64(0x0200'00ff'fe00'0000 | uint64_t{device.rail} << 16 | (device.node + 1U));
}

std::optional<Gid> GidAt(const FabricRecord& fabric, const DeviceRecord& device, int index) {
  ibv_gid gid = {.global = {htobe64(kLinkLocalPrefix), Guid(device)}};
  if (fabric.link == Link::kInfiniBand) {
    if (index != 0) return std::nullopt;
    return Gid{gid, IBV_GID_TYPE_IB};
  }
  if (index < 0 || index > kRoceV2Ipv4GidIndex) return std::nullopt;
  if (index >= 2) gid.global = {0, htobe64(kIpv4Marker << 32 | device.ip.load())};
  return Gid{gid, index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2};
}

std::span<const uint16_t> Pkeys(const FabricRecord& fabric) {
  static constexpr uint16_t kTable[] = {0xffff, 0x8001};
  return {kTable, fabric.link == Link::kRoce ? 1U : 2U};
}

bool IsIpv4(const ibv_gid& gid) {
  return gid.global.subnet_prefix == 0 && be64toh(gid.global.interface_id) >> 32 == kIpv4Marker;
}

bool HasGid(const FabricRecord& fabric, const DeviceRecord& device, const ibv_gid& gid) {
  const std::optional<Gid> own = GidAt(fabric, device, IsIpv4(gid) ? kRoceV2Ipv4GidIndex : 0);
  return own && Equal(own->value, gid);
}

ibv_gid RouteGid(const FabricRecord& fabric, const DeviceRecord& device) {
  return GidAt(fabric, device, fabric.link == Link::kRoce ? kRoceV2Ipv4GidIndex : 0)->value;
}

ibv_ah_attr PathTo(const FabricRecord& fabric, const DeviceRecord& device) {
  if (fabric.link == Link::kInfiniBand) return {.dlid = device.lid, .port_num = kPort};
  return {.grh = {.dgid = RouteGid(fabric, device),
                  .sgid_index = kRoceV2Ipv4GidIndex,
                  .hop_limit = kRoceHopLimit},
          .is_global = 1,
          .port_num = kPort};
}

bool Linked(const DeviceRecord& from, const DeviceRecord& to) {
  const auto active = [](const DeviceRecord& device) { return device.present && device.up; };
  return from.rail == to.rail && active(from) && active(to) &&
         (&from == &to || (!from.cut && !to.cut));
}

bool Addresses(const FabricRecord& fabric, const ibv_ah_attr& path, const DeviceRecord& device) {
  if (fabric.link == Link::kInfiniBand && path.dlid != device.lid) return false;
  if (path.is_global == 0) return fabric.link == Link::kInfiniBand;
  return HasGid(fabric, device, path.grh.dgid);
}

DeviceRecord* Route(FabricRecord& fabric, const DeviceRecord& from, const ibv_ah_attr& path) {
  for (NodeRecord& node : std::span(fabric.nodes, fabric.node_count)) {
    DeviceRecord& to = node.devices[from.rail];
    if (to.present && Addresses(fabric, path, to)) return Linked(from, to) ? &to : nullptr;
  }
  return nullptr;
}

bool Accepts(const FabricRecord& fabric, const DeviceRecord& from, const ibv_qp_attr& ours,
             const ibv_qp_attr& theirs) {
  // Every port has the same tables, so equal indices mean the same partition, or the same RoCE
  // version and address family.
  if (ours.pkey_index != theirs.pkey_index) return false;
  if (fabric.link == Link::kRoce && ours.ah_attr.grh.sgid_index != theirs.ah_attr.grh.sgid_index) {
    return false;
  }
  return Addresses(fabric, theirs.ah_attr, from);
}

}  // namespace softhca
