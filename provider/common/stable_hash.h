// A hash that every process computes alike, which std::hash does not promise: 64-bit FNV-1a.

#ifndef PROVIDER_COMMON_STABLE_HASH_H_
#define PROVIDER_COMMON_STABLE_HASH_H_

#include <cstdint>

namespace xrcm::ofi {

struct StableHash {
  void Add(uint8_t byte) { value = (value ^ byte) * 0x100'0000'01b3; }

  uint64_t value = 0xcbf2'9ce4'8422'2325;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_STABLE_HASH_H_
