// Where clients keep their counters: in the domain's file, which has a slot for each client. A slot
// is a `struct xrcm_counters`. The daemon assigns the slots, and a client maps its own.
#ifndef PROTO_COUNTER_FILE_H_
#define PROTO_COUNTER_FILE_H_

#include <cstdint>

#include "xrcm/counters.h"

namespace xrcm::protocol {

// Slots are numbered from 1 to this. 0 stands for none.
inline constexpr uint32_t kCounterSlots = 4096;
// A multiple of every page size. The file is sparse: a slot takes one page up to 27 nodes.
inline constexpr int64_t kCounterSlotBytes = 128 << 10;
inline constexpr int64_t kCounterFileBytes = kCounterSlots * kCounterSlotBytes;

static_assert(sizeof(xrcm_counters) == kCounterSlotBytes);

constexpr int64_t CounterSlotOffset(uint32_t slot) { return (slot - 1) * kCounterSlotBytes; }

}  // namespace xrcm::protocol

#endif  // PROTO_COUNTER_FILE_H_
