// The wire and the far end of one QP's connection. The sender plays the responder itself, on the
// arena, so that data moves while the target is busy or stopped. It belongs to a SendQueue, and is
// used under that queue's lock.

#ifndef SIM_SOFTHCA_LIB_TRANSPORT_H_
#define SIM_SOFTHCA_LIB_TRANSPORT_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <span>

#include "sim/softhca/lib/context.h"

namespace softhca {

// The two answers that call for a retry, as the status that they end in when retries run out.
inline constexpr ibv_wc_status kNoAnswer = IBV_WC_RETRY_EXC_ERR;
inline constexpr ibv_wc_status kReceiverNotReady = IBV_WC_RNR_RETRY_EXC_ERR;

inline bool IsAtomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}
inline bool IsSend(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}
// Whether data comes back into the request's own buffers.
inline bool Fetches(ibv_wr_opcode opcode) { return opcode == IBV_WR_RDMA_READ || IsAtomic(opcode); }

// A request whose local keys have been checked.
struct Message {
  const ibv_send_wr& wr;
  std::span<const iovec> data;
  uint32_t length;
};

class Transport {
 public:
  Transport(Context& context, QpRecord& own, uint32_t qpn)
      : context_(context), arena_(context.arena()), own_(own), qpn_(qpn) {}

  // Forgets the last connection. `psn` is that of the next request.
  void Restart(uint32_t psn);
  uint32_t psn() const { return psn_; }

  // One attempt to get a request to the responder. Gives its answer, which has yet to come back.
  ibv_wc_status Deliver(const Message& message);
  // Lets only the first packets of the request arrive, about so many 256ths of them. Deliver brings
  // the rest. False if nothing arrived: the request is one packet, or Deliver would not succeed.
  [[gnu::noinline]] bool DeliverHead(const Message& message, uint8_t part);

  // For a request that has just been delivered, on a fabric with a bandwidth. It queues the bytes
  // at both ports, and gives the time at which they have passed.
  Clock::time_point TakeBandwidth(uint32_t length, bool fetches, Clock::time_point now);

  // Whether the responder's answers have stopped reaching this QP for good. A request does not name
  // its QP, so the responder answers whichever QP it was connected to.
  bool answers_lost() const { return acks_lost_ || !answers_us_; }
  // Whether the link carries packets just now.
  bool Routed();
  // Whether packets reach a QP that takes them. It sets `status_`.
  bool Reach();

  // The timer code that came with the last kReceiverNotReady.
  uint8_t rnr_timer() const { return peer_->attr.min_rnr_timer; }
  // Whether the last kNoAnswer came from a process that has lost its memory but not yet its
  // objects.
  bool target_is_dying() const { return target_is_dying_; }

 private:
  [[gnu::noinline]] bool Inspect();
  uint32_t Packets(const Message& message) const;
  ibv_wc_status Respond(const Message& message, uint32_t packets);
  bool FindTarget(uint32_t srqn, Target& target) const;
  bool Enabled(ibv_wr_opcode opcode) const;

  ibv_wc_status Send(const Target& target, const Message& message);
  [[gnu::noinline]] ibv_wc_status Rdma(const Target& target, const Message& message);
  [[gnu::noinline]] ibv_wc_status Atomic(const Target& target, const Message& message);

  // Moves the responder's PSN on, which is the instant at which it accepts the request. False if
  // the QP has been changed since `status_` was read.
  bool Accept();
  std::optional<SharedQueue::Claimed> TakeReceive(const Target& target, ibv_wc_status* answer);
  [[gnu::noinline]] std::optional<SharedQueue::Claimed> ResumeReceive(const Target& target,
                                                                      ibv_wc_status* answer);
  // The queue's owner posts it again, and sees nothing of it.
  void Abandon(const Target& target, const SharedQueue::Claimed& taken);
  // Accepts the request together with a receive, or else gives the answer.
  std::optional<SharedQueue::Claimed> AcceptWithReceive(const Target& target,
                                                        ibv_wc_status* answer);
  ibv_wc_status CompleteReceive(const Target& target, const SharedQueue::Claimed& taken,
                                const Message& message, ibv_wc_status status, uint8_t flags);
  bool Publish(const Target& target, const SharedQueue::Claimed& taken, bool solicited);
  // Between the message's buffers and `remote`, which is at least as long.
  [[gnu::noinline]] Copied Move(const Target& target, const Message& message, const ibv_sge* remote,
                                uint32_t access);
  // Moves only the first `length` bytes, and suffers no fault.
  Copied MoveBytes(const Target& target, std::span<const iovec> data, uint32_t length,
                   const ibv_sge* remote, uint32_t access);
  ibv_wc_status AnswerTo(const Target& target, Copied failure);
  // Moves the responder to ERR, and gives `answer`.
  [[gnu::noinline]] ibv_wc_status Refuse(ibv_wc_status answer, int64_t event);
  Request AboutPeer(Op op, int64_t value = 0) const;

  Context& context_;
  const Arena arena_;
  QpRecord& own_;
  const uint32_t qpn_;
  uint32_t psn_ = 0;
  bool acks_lost_ = false;
  bool tail_lost_ = false;
  bool receive_is_held_ = false;  // By the responder, for the head of the next request.

  // The route, which holds while the fabric's epoch and the peer's serial stay the same.
  std::optional<uint32_t> epoch_;
  DeviceRecord* device_ = nullptr;
  QpRecord* peer_ = nullptr;
  uint32_t peer_serial_ = 0;
  bool answers_us_ = false;
  uint32_t longest_carried_ = 0;  // Longer messages have packets that a port drops.
  uint32_t longest_agreed_ = 0;   // Longer messages show that the two path MTUs differ.

  // The attempt in progress.
  QpStatus status_ = {};
  uint32_t next_expected_ = 0;
  bool target_is_dying_ = false;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_TRANSPORT_H_
