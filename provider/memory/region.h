// Memory that is registered with a device, and the interface through which it gets registered. No
// verbs appear here, so that the layers above can run over a fake device.

#ifndef PROVIDER_MEMORY_REGION_H_
#define PROVIDER_MEMORY_REGION_H_

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "provider/common/io_vector.h"

namespace xrcm::ofi {

// Whole pages, from `begin` up to `end`.
struct PageRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  static uintptr_t PageSize() { return static_cast<uintptr_t>(getpagesize()); }
  static PageRange Around(const void* start, size_t size) {
    const auto address = reinterpret_cast<uintptr_t>(start);
    const uintptr_t page = PageSize();
    return {address & -page, (address + size + page - 1) & -page};
  }

  size_t size() const { return end - begin; }
  bool Covers(PageRange other) const { return begin <= other.begin && other.end <= end; }
  bool Overlaps(PageRange other) const { return begin < other.end && other.begin < end; }
};

// What the device may do with a region. It may always read it locally.
enum class Access { kLocalRead, kLocalWrite, kRemoteRead, kRemoteWrite, kRemoteReadAndWrite };

inline bool AllowsRemoteRead(Access access) {
  return access == Access::kRemoteRead || access == Access::kRemoteReadAndWrite;
}
inline bool AllowsRemoteWrite(Access access) {
  return access == Access::kRemoteWrite || access == Access::kRemoteReadAndWrite;
}

inline constexpr size_t kMaxRails = 8;

// The rkeys of one region: at most one for each rail, as the region's owner numbers its rails.
// Packets carry it.
class RemoteKeys {
 public:
  std::optional<uint32_t> On(size_t rail) const {
    return (present_ >> rail & 1) != 0 ? std::optional(keys_[rail]) : std::nullopt;
  }
  void Set(size_t rail, uint32_t key) {
    present_ |= uint64_t{1} << rail;
    keys_[rail] = key;
  }
  bool operator==(const RemoteKeys&) const = default;

 private:
  uint64_t present_ = 0;
  uint32_t keys_[kMaxRails] = {};
};

struct RegionKeys {
  // Deregisters it now. No later registration lets a peer reach memory with this key and its
  // addresses, although devices reuse keys.
  virtual void Revoke() = 0;

  uint32_t lkey = 0;
  RemoteKeys rkeys;
  // What a peer must add to an address, to reach it through `rkeys`.
  uint64_t remote_offset = 0;

 protected:
  ~RegionKeys() = default;
};

// A memory region (MR). It is deregistered when its last holder lets go.
using Region = std::shared_ptr<RegionKeys>;

// Registers memory. It must outlive its regions. One thread at a time.
class MemoryDevice {
 public:
  // Null, with errno set, if the device refuses.
  virtual Region RegisterMemory(PageRange range, Access access) = 0;
  // For memory that the application opens to its peers. The range need not be whole pages, and the
  // caller chooses the region's `remote_offset`, in whole pages.
  virtual Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) = 0;

 protected:
  ~MemoryDevice() = default;
};

// A registered buffer with room for one packet.
struct PacketBuffer {
  char* bytes = nullptr;
  uint32_t lkey = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_REGION_H_
