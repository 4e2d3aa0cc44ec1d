// The memory that a domain has opened to its peers with fi_mr_reg, by key. The domain owns it, and
// its endpoints read it, all under the domain's lock.

#ifndef PROVIDER_PROTOCOL_REGION_TABLE_H_
#define PROVIDER_PROTOCOL_REGION_TABLE_H_

#include <cstdint>
#include <functional>
#include <unordered_map>

#include "provider/protocol/region_key.h"

namespace xrcm::ofi {

struct ExposedRegion {
  uintptr_t start = 0;
  size_t size = 0;
  uint64_t access = 0;  // FI_REMOTE_READ, FI_REMOTE_WRITE or both.
  uint64_t key = 0;
  std::function<void()> count_write;  // If a counter is bound to it.
};

class RegionTable {
 public:
  // The two ways in which peers name memory. In the first, regions are pinned, and the adapter
  // reads and writes them. In the second, a region need not be backed by pages, so it cannot be.
  enum class Naming {
    kProviderKeyAndAddress,  // FI_MR_PROV_KEY, FI_MR_VIRT_ADDR and FI_MR_ALLOCATED.
    kRequestedKeyAndOffset,  // No mode bits.
  };

  RegionTable(Naming naming, bool counts_accesses)
      : naming_(naming), counts_accesses_(counts_accesses) {}

  bool has_provider_keys() const { return naming_ == Naming::kProviderKeyAndAddress; }
  // The address by which peers know a region's first byte.
  uint64_t BaseOf(const ExposedRegion& region) const {
    return has_provider_keys() ? region.start : 0;
  }

  // For an endpoint with FI_RMA_EVENT. False if keys that ask for no notice may be out already.
  bool StartCounting() {
    if (has_provider_keys() && !counts_accesses_ && !regions_.empty()) return false;
    return counts_accesses_ = true;
  }

  // A key that has no rkey yet, and that no region has had.
  RegionKey NewKey() {
    ++last_serial_;
    return {.rkey = static_cast<uint32_t>(last_serial_ >> RegionKey::kSerialBits),
            .serial = last_serial_ % (uint64_t{1} << RegionKey::kSerialBits),
            .is_counted = counts_accesses_};
  }

  // The region must stay where it is until it is removed. False if its key is in use.
  bool Add(const ExposedRegion& region) { return regions_.emplace(region.key, &region).second; }
  void Remove(const ExposedRegion& region) { regions_.erase(region.key); }
  // Null if there is none.
  const ExposedRegion* Find(uint64_t key) const {
    const auto found = regions_.find(key);
    return found != regions_.end() ? found->second : nullptr;
  }

 private:
  const Naming naming_;
  bool counts_accesses_;
  uint64_t last_serial_ = 0;
  std::unordered_map<uint64_t, const ExposedRegion*> regions_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_REGION_TABLE_H_
