// Polls an endpoint's CQ, and turns each entry back into the caller's request. For the endpoint's
// thread. Its fast path is in this header, so that it becomes part of xrcm_poll.
#ifndef CLIENT_LIB_ENDPOINT_CQ_READER_H_
#define CLIENT_LIB_ENDPOINT_CQ_READER_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "client/lib/boundary.h"
#include "client/lib/endpoint/repairer.h"

namespace xrcm::client {

class CqReader {
 public:
  struct Batch {
    int taken;  // A count, or a negative errno.
    bool more;  // The CQ may hold more, and there is room for it.
  };

  CqReader(ibv_cq* cq, ConnectionTable& connections, Repairer& repairer, Verdicts& verdicts)
      : cq_(cq), connections_(connections), repairer_(repairer), verdicts_(verdicts) {}

  // Polls the device once. Failed requests go to the Repairer, and not to `out`. It is static
  // because a load through this object's references would add instructions to every poll.
  static Batch ReadBatch(ibv_cq* cq, const ConnectionTable& connections, Repairer& repairer,
                         xrcm_completion* out, int max);
  // Goes on after `taken` completions, until the CQ is empty or `out` is full. It also ends the
  // connections that have drained.
  int ReadRest(xrcm_completion* out, int max, int taken);
  // Moves all that the CQ holds to the Verdicts, for later polls.
  void SetAllAside();

 private:
  static constexpr int kBatchSize = 64;

  ibv_cq* const cq_;
  ConnectionTable& connections_;
  Repairer& repairer_;
  Verdicts& verdicts_;
};

inline uint64_t StatusAndOpcodeOf(const ibv_wc& wc) {
  static_assert(offsetof(ibv_wc, opcode) == offsetof(ibv_wc, status) + 4);
  uint64_t both;
  std::memcpy(&both, reinterpret_cast<const char*>(&wc) + offsetof(ibv_wc, status), sizeof both);
  return both;
}

// The QP number alone cannot tell a request from a receive: a receive can stay in the CQ after its
// receive QP has gone, and a send QP may have that number by now.
inline bool IsSuccessfulRequest(uint64_t status_and_opcode) {
  static_assert(IBV_WC_SUCCESS == 0);
  constexpr auto kFailedOrReceived = std::bit_cast<uint64_t>(std::array<int, 2>{~0, IBV_WC_RECV});
  return (status_and_opcode & kFailedOrReceived) == 0;
}

// As FillCompletion with the slot's `wr_id`, but it writes no byte twice.
inline void FillDelivered(xrcm_completion& out, const ibv_wc& wc, uint64_t status_and_opcode,
                          const Slot& slot) {
  constexpr size_t kRest = offsetof(ibv_wc, vendor_err);
  constexpr size_t kEnd = sizeof(xrcm_completion) - offsetof(xrcm_completion, destination);
  static_assert(sizeof(Slot) - offsetof(Slot, destination) == kEnd);
  char* const bytes = reinterpret_cast<char*>(&out);
  out.wc.wr_id = slot.wr_id;
  std::memcpy(bytes + offsetof(ibv_wc, status), &status_and_opcode, sizeof status_and_opcode);
  std::memcpy(bytes + kRest, reinterpret_cast<const char*>(&wc) + kRest, sizeof wc - kRest);
  std::memcpy(bytes + offsetof(xrcm_completion, destination),
              reinterpret_cast<const char*>(&slot) + offsetof(Slot, destination), kEnd);
}

// Field by field, since GCC clears an aggregate before it fills it.
inline void FillCompletion(xrcm_completion& out, const ibv_wc& wc, Destination* destination,
                           xrcm_verdict verdict) {
  out.wc = wc;
  out.destination = destination;
  out.verdict = verdict;
  out.reserved = 0;
}

[[gnu::always_inline]] inline CqReader::Batch CqReader::ReadBatch(
    ibv_cq* cq, const ConnectionTable& connections, Repairer& repairer, xrcm_completion* out,
    int max) {
  ibv_wc entries[kBatchSize + 1];
  const int count = ibv_poll_cq(cq, std::min(max, kBatchSize), entries);
  if (count <= 0) return {count == 0 ? 0 : -Report(EIO, "xrcm_poll: the CQ has failed"), false};
  xrcm_completion* next = out;
  // No QP has this number, so the inner loop needs no test for the end.
  entries[count].qp_num = UINT32_MAX;
  const ibv_wc* const end = entries + count;
  const ibv_wc* wc = entries;
  do {
    const uint32_t qpn = wc->qp_num;
    Connection* const connection = connections.FindByQpn(qpn);
    uint64_t status_and_opcode = StatusAndOpcodeOf(*wc);
    if (connection == nullptr || !IsSuccessfulRequest(status_and_opcode)) {
      if (connection != nullptr && wc->status != IBV_WC_SUCCESS &&
          connection->ring.IsSlot(wc->wr_id)) {
        repairer.OnFailedRequest(*connection, *wc);
      } else {
        FillCompletion(*next++, *wc, nullptr, XRCM_VERDICT_NONE);
      }
      ++wc;
      continue;
    }
    // Completions come in bursts from one QP, so its connection is looked up once for all.
    Slot* slot = nullptr;
    do {
      slot = reinterpret_cast<Slot*>(wc->wr_id);
      if ((slot->flags & IBV_SEND_SIGNALED) != 0) [[likely]]
        FillDelivered(*next++, *wc, status_and_opcode, *slot);
      if ((++wc)->qp_num != qpn) break;
      status_and_opcode = StatusAndOpcodeOf(*wc);
    } while (IsSuccessfulRequest(status_and_opcode));
    connection->ring.tail = slot + 1;
  } while (wc != end);
  const int taken = static_cast<int>(next - out);
  // A short count must mean that the CQ is empty, or a caller would sleep with entries in it.
  return {taken, taken < max && (count == max || count == kBatchSize)};
}

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CQ_READER_H_
