// What fi_mr_key gives when the provider chooses the keys. It holds all that a peer needs for an
// RDMA read or write, so that not even the first one involves the target's CPU. A plain value.

#ifndef PROVIDER_PROTOCOL_REGION_KEY_H_
#define PROVIDER_PROTOCOL_REGION_KEY_H_

#include <bit>
#include <cstdint>

#include "provider/common/address.h"
#include "provider/memory/region.h"

namespace xrcm::ofi {

struct RegionKey {
  static constexpr int kSerialBits = 15;

  static RegionKey Of(uint64_t key) { return std::bit_cast<RegionKey>(key); }
  uint64_t value() const { return std::bit_cast<uint64_t>(*this); }

  // Devices give the rkey of a closed region to the next one. So each region's addresses are moved
  // by its serial number, and an access with an old key is out of range. The top bit keeps them
  // apart from the addresses of messages' buffers.
  uint64_t remote_offset() const { return (uint64_t{1} << kSerialBits | serial) << 48; }

  // Each endpoint of a domain has its own protection domain, and the key has room for one rkey.
  // It takes that of the first rail which is still in its first generation.
  void SetRkey(const Address& endpoint, const RemoteKeys& keys) {
    for (uint8_t index = 0; index < kMaxRails && !has_rkey; ++index) {
      if (const std::optional<uint32_t> found = keys.On(RailId{index})) {
        rkey = *found;
        rail = index;
        has_rkey = true;
        endpoint_tag = TagOf(endpoint);
      }
    }
  }
  // Empty unless the rkey is that endpoint's.
  RemoteKeys KeysAt(const Address& endpoint) const {
    RemoteKeys keys;
    if (has_rkey && endpoint_tag == TagOf(endpoint))
      keys.Set(RailId{static_cast<uint8_t>(rail)}, rkey);
    return keys;
  }

  uint64_t rkey : 32 = 0;  // Without `has_rkey`, the higher bits of the serial number.
  uint64_t serial : kSerialBits = 0;
  uint64_t rail : 3 = 0;
  uint64_t has_rkey : 1 = false;
  uint64_t is_counted : 1 = false;  // The target counts accesses, so it must be told of each.
  uint64_t endpoint_tag : 11 = 0;
  uint64_t unused : 1 = 0;  // So that no key is FI_KEY_NOTAVAIL.

 private:
  // If two endpoints of a domain share a tag, a peer's first access to one of them is refused, and
  // is then served by the CPU.
  static uint64_t TagOf(const Address& endpoint) { return endpoint.id % 2039; }
};

static_assert(kMaxRails <= 8);

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_REGION_KEY_H_
