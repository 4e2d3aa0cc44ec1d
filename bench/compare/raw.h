// What a rank of a baseline holds in place of the library: verbs objects and nothing else. The
// handles of verbs_core make one verbs call each. One thread at a time; failures are thrown.
#ifndef BENCH_COMPARE_RAW_H_
#define BENCH_COMPARE_RAW_H_

#include <span>
#include <stdexcept>
#include <string>

#include "bench/buffer.h"
#include "verbs_core/port.h"
#include "verbs_core/qp.h"

namespace xrcm::bench {

// The library's defaults, which the other side of each comparison uses.
inline constexpr uint32_t kSendDepth = 256;
inline constexpr uint32_t kSendEntries = 4096;
inline constexpr uint32_t kInlineBytes = 64;

// An RC mesh shares one receive queue, as MPI's do. verbs_core has no use for either type.
struct PlainSrq : verbs::Handle<ibv_srq> {
  explicit PlainSrq(ibv_srq* srq) : Handle(srq) {}
};
struct RcQp : verbs::Qp {
  explicit RcQp(ibv_qp* qp = nullptr) : Qp(qp) {}
};

struct RawRank {
  // Ranks of a node that name the same file share an XRC domain.
  RawRank(const std::string& domain_file, uint32_t receives, uint32_t sends);

  // Each of these is in INIT.
  verbs::SendQp NewSendQp() const;
  verbs::ReceiveQp NewReceiveQp() const;
  RcQp NewRcQp(const PlainSrq& receives) const;

  verbs::Path PathTo(const verbs::PortAddress& remote) const;
  PlainSrq NewPlainSrq(uint32_t depth) const;

  const verbs::Port port;
  const verbs::Context context;
  const verbs::Pd pd;
  const verbs::Cq send_cq;
  const verbs::Cq receive_cq;
  const verbs::XrcDomain domain;
  const verbs::XrcSrq srq;
};

// The part of `slots` that it filled, all of them successes.
inline std::span<ibv_wc> PollRaw(ibv_cq* cq, std::span<ibv_wc> slots) {
  const int count = ibv_poll_cq(cq, static_cast<int>(slots.size()), slots.data());
  if (count < 0) throw std::runtime_error("a CQ has failed");
  for (const ibv_wc& completion : slots.first(count)) {
    if (completion.status != IBV_WC_SUCCESS) {
      throw std::runtime_error(ibv_wc_status_str(completion.status));
    }
  }
  return slots.first(count);
}

// Every slot, with its number as `wr_id`.
void PostReceives(ibv_srq* srq, Buffer& inbox);

// To RTR.
void Accept(verbs::Qp& receiver, const verbs::Path& path, verbs::RemoteQp sender);
// To RTS.
void Dial(verbs::SendQp& sender, const verbs::Path& path, verbs::RemoteQp receiver);

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_RAW_H_
