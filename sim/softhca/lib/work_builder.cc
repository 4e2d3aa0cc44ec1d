// The ibv_wr_* calls. They collect ordinary requests, which ibv_wr_complete posts together.

#include "sim/softhca/lib/qp.h"

namespace softhca {
namespace {

WorkQp& Builder(ibv_qp_ex* qp) { return *static_cast<WorkQp*>(qp); }
StoredRequest& Last(ibv_qp_ex* qp) { return Builder(qp).batch.back(); }

ibv_send_wr& Begin(ibv_qp_ex* qp, ibv_wr_opcode opcode) {
  std::list<StoredRequest>& batch = Builder(qp).batch;
  ibv_send_wr* previous = batch.empty() ? nullptr : &batch.back().wr;
  // Whether the data is inline is up to the setter that follows.
  batch.push_back(
      {{.wr_id = qp->wr_id, .opcode = opcode, .send_flags = qp->wr_flags & ~IBV_SEND_INLINE}});
  if (previous != nullptr) previous->next = &batch.back().wr;
  return batch.back().wr;
}

ibv_send_wr& BeginRdma(ibv_qp_ex* qp, ibv_wr_opcode opcode, uint32_t rkey, uint64_t address) {
  ibv_send_wr& wr = Begin(qp, opcode);
  wr.wr.rdma = {address, rkey};
  return wr;
}

void EndBatch(ibv_qp_ex* qp) {
  Builder(qp).batch.clear();
  Builder(qp).building.unlock();
}

}  // namespace

void InstallWorkBuilder(ibv_qp_ex& calls) {
  calls.wr_start = [](ibv_qp_ex* qp) { Builder(qp).building.lock(); };
  calls.wr_abort = EndBatch;
  calls.wr_complete = [](ibv_qp_ex* qp) {
    std::list<StoredRequest>& batch = Builder(qp).batch;
    ibv_send_wr* bad_wr;
    const int error = Builder(qp).sends->Post(batch.empty() ? nullptr : &batch.front().wr, &bad_wr,
                                              /*all_or_none=*/true);
    EndBatch(qp);
    return error;
  };

  calls.wr_send = [](ibv_qp_ex* qp) { Begin(qp, IBV_WR_SEND); };
  calls.wr_send_imm = [](ibv_qp_ex* qp, __be32 immediate) {
    Begin(qp, IBV_WR_SEND_WITH_IMM).imm_data = immediate;
  };
  calls.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    BeginRdma(qp, IBV_WR_RDMA_READ, rkey, address);
  };
  calls.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    BeginRdma(qp, IBV_WR_RDMA_WRITE, rkey, address);
  };
  calls.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 immediate) {
    BeginRdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address).imm_data = immediate;
  };
  calls.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare,
                               uint64_t swap) {
    Begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {address, compare, swap, rkey};
  };
  calls.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
    Begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {address, add, 0, rkey};
  };

  calls.wr_set_xrc_srqn = [](ibv_qp_ex* qp, uint32_t srqn) {
    Last(qp).wr.qp_type.xrc.remote_srqn = srqn;
  };
  calls.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
    const ibv_sge sge = {address, length, lkey};
    Last(qp).SetSges({&sge, 1});
  };
  calls.wr_set_sge_list = [](ibv_qp_ex* qp, size_t count, const ibv_sge* list) {
    Last(qp).SetSges({list, count});
  };
  calls.wr_set_inline_data = [](ibv_qp_ex* qp, void* data, size_t length) {
    Last(qp).AppendInline(data, length);
  };
  calls.wr_set_inline_data_list = [](ibv_qp_ex* qp, size_t count, const ibv_data_buf* list) {
    for (const ibv_data_buf& part : std::span(list, count)) {
      Last(qp).AppendInline(part.addr, part.length);
    }
  };
}

}  // namespace softhca
