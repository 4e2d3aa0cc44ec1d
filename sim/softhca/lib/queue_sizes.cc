#include "sim/softhca/lib/queue_sizes.h"

#include <algorithm>
#include <bit>

#include "sim/softhca/common/layout.h"

namespace softhca {
namespace {

// A work queue entry (WQE) is made of segments, and a send WQE takes whole blocks of its ring.
constexpr uint64_t kSegmentBytes = 16;
constexpr uint64_t kBlockBytes = 64;
constexpr uint64_t kLongestSendWqe = 1024;
constexpr uint64_t kInlineHeaderBytes = 4;

// What a send WQE needs before its data, for the longest opcode that the QP may be given.
uint64_t SendOverhead(const ibv_qp_init_attr_ex& init) {
  constexpr uint64_t kRdma =
      IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
  constexpr uint64_t kAtomics =
      IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  // A QP that does not list its opcodes has room to bind a memory window.
  uint64_t segments = 12;
  if ((init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
    const uint64_t ops = init.send_ops_flags;
    segments = (ops & kAtomics) != 0 ? 3 : (ops & kRdma) != 0 ? 2 : 1;
  }
  if (init.qp_type == IBV_QPT_XRC_SEND) ++segments;  // The SRQ number.
  return segments * kSegmentBytes;
}

bool AddSendQueue(const ibv_qp_init_attr_ex& init, QpSizes& sizes) {
  const ibv_qp_cap& wanted = init.cap;
  if (wanted.max_send_wr == 0) return true;
  const uint64_t overhead = SendOverhead(init);
  const uint64_t data =
      std::max(wanted.max_send_sge * kSegmentBytes, kInlineHeaderBytes + wanted.max_inline_data);
  const uint64_t wqe = (overhead + data + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  if (wqe > kLongestSendWqe || wanted.max_send_sge > kMaxSges) return false;
  const uint64_t ring = std::bit_ceil(wanted.max_send_wr * wqe);
  if (ring > kMaxWrs * kBlockBytes) return false;
  sizes.cap.max_send_wr = ring / wqe;
  sizes.cap.max_send_sge = wanted.max_send_sge;
  sizes.cap.max_inline_data = wqe - overhead - kInlineHeaderBytes;
  sizes.ring_bytes += ring;
  return true;
}

bool AddReceiveQueue(const ibv_qp_cap& wanted, QpSizes& sizes) {
  if (wanted.max_recv_wr == 0) return true;
  if (wanted.max_recv_wr > kMaxWrs || wanted.max_recv_sge > kMaxSges) return false;
  const uint64_t wqe = std::bit_ceil(std::max(wanted.max_recv_sge, 1U) * kSegmentBytes);
  const uint64_t ring = std::max(std::bit_ceil(wanted.max_recv_wr) * wqe, kBlockBytes);
  sizes.cap.max_recv_wr = ring / wqe;
  sizes.cap.max_recv_sge = wqe / kSegmentBytes;
  sizes.ring_bytes += ring;
  return true;
}

}  // namespace

std::optional<QpSizes> SizeQp(const ibv_qp_init_attr_ex& init) {
  QpSizes sizes = {};
  const bool receives = init.qp_type == IBV_QPT_RC && init.srq == nullptr;
  if (!AddSendQueue(init, sizes) || (receives && !AddReceiveQueue(init.cap, sizes))) {
    return std::nullopt;
  }
  return sizes;
}

std::optional<SrqSizes> SizeSrq(const ibv_srq_attr& wanted) {
  if (wanted.max_wr == 0 || wanted.max_wr >= kMaxWrs || wanted.max_sge > kMaxSrqSges) {
    return std::nullopt;
  }
  // The ring is a linked list, so each WQE starts with a link, and one WQE is always the tail.
  const uint32_t wqe = std::bit_ceil((1 + std::max(wanted.max_sge, 1U)) * kSegmentBytes);
  const uint32_t entries = std::bit_ceil(wanted.max_wr + 1);
  // Where the adapter allows it, libmlx5 doubles the ring to have spare WQEs for page faults.
  const uint32_t with_spares = std::min(2 * entries, kMaxWrs);
  return SrqSizes{
      .attr = {.max_wr = entries - 1, .max_sge = static_cast<uint32_t>(wqe / kSegmentBytes - 1)},
      .ring_bytes = size_t{with_spares} * wqe};
}

}  // namespace softhca
