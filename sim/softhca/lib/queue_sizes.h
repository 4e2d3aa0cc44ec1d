// The sizes that libmlx5 gives to queues on a ConnectX adapter, and the memory that it pins for
// them. Pure functions, for any thread.

#ifndef SIM_SOFTHCA_LIB_QUEUE_SIZES_H_
#define SIM_SOFTHCA_LIB_QUEUE_SIZES_H_

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace softhca {

struct QpSizes {
  ibv_qp_cap cap;
  size_t ring_bytes;
};

// For an RC or XRC send QP. Nothing if the request does not fit the adapter.
std::optional<QpSizes> SizeQp(const ibv_qp_init_attr_ex& init);

struct SrqSizes {
  ibv_srq_attr attr;
  size_t ring_bytes;
};

std::optional<SrqSizes> SizeSrq(const ibv_srq_attr& wanted);

inline constexpr size_t kCqEntryBytes = 64;

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_QUEUE_SIZES_H_
