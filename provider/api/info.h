// fi_getinfo: what the provider offers, and whether that is enough for a caller. Any thread.

#ifndef PROVIDER_API_INFO_H_
#define PROVIDER_API_INFO_H_

#include <rdma/fabric.h>

namespace xrcm::ofi {

// Sends that may wait for one peer, unless the caller asks for more.
inline constexpr size_t kDefaultBacklog = 1024;

inline constexpr uint64_t kSendLevels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
// What may be an endpoint's default flags.
inline constexpr uint64_t kSendOpFlags = FI_COMPLETION | FI_INJECT | kSendLevels;
inline constexpr uint64_t kReceiveOpFlags = FI_COMPLETION | FI_MULTI_RECV;

// The orders that an endpoint always keeps, and those that it keeps only if asked, since each
// operation then waits for the one-sided operations before it.
inline constexpr uint64_t kFreeOrders = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                        FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
inline constexpr uint64_t kCostlyOrders =
    FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_SAR | FI_ORDER_SAW |
    FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;

uint64_t OrdersWantedBy(const fi_info& info);

int GetInfo(uint32_t version, const char* node, const char* service, uint64_t flags,
            const fi_info* hints, fi_info** out);

// Whether the provider offers all that `wanted` asks for. If not, it logs the first thing it lacks.
bool CanSatisfy(uint32_t version, const fi_info& wanted);

// The capabilities that a request for `wanted` turns on.
uint64_t GrantedCaps(uint64_t wanted);

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_INFO_H_
