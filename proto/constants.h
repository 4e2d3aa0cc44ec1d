// The names and limits that the .proto files state in their comments.
#ifndef PROTO_CONSTANTS_H_
#define PROTO_CONSTANTS_H_

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace xrcm::protocol {

inline constexpr char kRelease[] = "0.2.0";
inline constexpr char kDefaultSocket[] = "/run/xrcm/xrcmd.sock";
inline constexpr char kSocketName[] = "xrcmd.sock";
inline constexpr char kHandoverSocketName[] = "handover.sock";
inline constexpr char kErrnoMetadata[] = "xrcm-errno";

inline constexpr size_t kMaxNameBytes = 255;
inline constexpr size_t kMaxQueueDataBytes = 256;
inline constexpr int kMaxBatch = 4096;
inline constexpr int kMaxEventsPerMessage = 1024;
inline constexpr int kMaxRequestBytes = 2 << 20;

inline constexpr uint32_t kMaxExpectedNodes = 65536;
// QPs that were created ahead are destroyed once none has been created or taken for this long.
inline constexpr std::chrono::seconds kLifeOfSpareQps{30};
// A daemon that asks for a connection to be evicted waits this long before it asks for others.
inline constexpr std::chrono::milliseconds kLongestAskToEvict{200};
inline constexpr uint32_t kDefaultTimeoutMs = 30'000;
inline constexpr uint32_t kFirstAssignedRank = 1U << 31;

}  // namespace xrcm::protocol

#endif  // PROTO_CONSTANTS_H_
