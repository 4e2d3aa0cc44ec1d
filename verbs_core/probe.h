// Proves that two ports reach each other, with an RDMA write and read over an RC pair. It shares
// no object with any job. One thread at a time, which may block.
//
// Each node creates a Probe, and the caller carries their offers across. The responder calls
// Serve and keeps its Probe until the initiator's Run has returned.
#ifndef VERBS_CORE_PROBE_H_
#define VERBS_CORE_PROBE_H_

#include <chrono>
#include <cstdint>
#include <memory>

#include "verbs_core/context.h"
#include "verbs_core/cq.h"
#include "verbs_core/memory.h"
#include "verbs_core/numbers.h"
#include "verbs_core/path.h"
#include "verbs_core/qp.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

struct ProbeOffer {
  Qpn qpn{};
  Psn psn{};
  uint64_t address = 0;
  uint32_t rkey = 0;
};

// Every error names the step that failed; from Serve and Run, both GIDs too.
class Probe {
 public:
  static Result<std::unique_ptr<Probe>> Create(const Port& local);

  ProbeOffer offer() const;

  // Returns at once; from then on the device answers by itself.
  Status Serve(const Path& path, const PortAddress& remote, const ProbeOffer& initiator);

  // Writes a full-sized packet to the responder and reads it back, which also catches a switch
  // with too small an MTU. Gives the time of a small read. ETIMEDOUT if nothing answers.
  Result<std::chrono::nanoseconds> Run(const Path& path, const PortAddress& remote,
                                       const ProbeOffer& responder,
                                       std::chrono::steady_clock::time_point deadline);

 private:
  static constexpr uint32_t kBytes = MtuBytes(IBV_MTU_4096);

  Probe() = default;
  Status Transfer(ibv_wr_opcode opcode, uint8_t* buffer, uint32_t length, const ProbeOffer& target,
                  std::chrono::steady_clock::time_point deadline);
  Error Failed(const PortAddress& remote, const Error& cause) const;

  Port local_;
  Psn psn_{};
  struct {
    uint8_t written[kBytes];
    uint8_t read[kBytes];
  } memory_{};
  // In the order of creation, so that they go in the reverse.
  Context context_;
  Pd pd_;
  Mr mr_;
  Cq cq_;
  RcQp qp_;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_PROBE_H_
