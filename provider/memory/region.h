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

// One of an endpoint's rails, as the endpoint numbers them.
struct RailId {
  uint8_t index = 0;
  // It changes each time that the rail is opened again, as after its device has been away, since
  // the keys from before are then worthless. It is 0 while the rail is not open.
  uint8_t generation = 1;
};

// Bit N stands for the rail with index N.
using RailSet = uint8_t;
inline constexpr RailSet kAllRails = UINT8_MAX;
inline RailSet SetOf(RailId rail) { return static_cast<RailSet>(1U << rail.index); }

// The keys of one region: at most one for each of its owner's rails. Packets carry it.
class RailKeys {
 public:
  std::optional<uint32_t> On(RailId rail) const {
    const bool has_key = rail.generation != 0 && generations_[rail.index] == rail.generation;
    return has_key ? std::optional(keys_[rail.index]) : std::nullopt;
  }
  void Set(RailId rail, uint32_t key) {
    generations_[rail.index] = rail.generation;
    keys_[rail.index] = key;
  }
  bool operator==(const RailKeys&) const = default;

 private:
  uint8_t generations_[kMaxRails] = {};
  uint32_t keys_[kMaxRails] = {};
};
using RemoteKeys = RailKeys;

struct RegionKeys {
  // Deregisters it now.
  virtual void Revoke() = 0;

  RailKeys lkeys;
  RailKeys rkeys;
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
  // Its regions have their keys under this id.
  virtual RailId rail_id() const { return {}; }
  // The range need not be whole pages, but `remote_offset` must. Null, with errno set, if the
  // device refuses.
  virtual Region ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) = 0;
  virtual Region RegisterMemory(PageRange range, Access access) {
    return ExposeMemory(range, access, 0);
  }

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
