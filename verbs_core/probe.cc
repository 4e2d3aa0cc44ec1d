#include "verbs_core/probe.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "base/try.h"

namespace xrcm::verbs {
namespace {

using Clock = std::chrono::steady_clock;

// A healthy fabric answers in microseconds. Past this, the wait is not worth a core.
constexpr std::chrono::microseconds kSpin{200};
constexpr std::chrono::microseconds kNap{500};

constexpr char kSilence[] =
    "The ports do not reach each other over the fabric; check the rail's device, port and "
    "gid_subnet on both nodes";

}  // namespace

Result<std::unique_ptr<Probe>> Probe::Create(const Port& local) {
  std::unique_ptr<Probe> probe(new Probe);
  probe->local_ = local;
  probe->psn_ = RandomPsn();
  XRCM_ASSIGN_OR_RETURN(probe->context_, Context::Open(local.device));
  XRCM_ASSIGN_OR_RETURN(probe->pd_, Pd::Create(probe->context_));
  constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  XRCM_ASSIGN_OR_RETURN(probe->mr_, Mr::Register(probe->pd_, &probe->memory_, 2 * kBytes, kAccess));
  XRCM_ASSIGN_OR_RETURN(probe->cq_, Cq::Create(probe->context_, 2));
  XRCM_ASSIGN_OR_RETURN(probe->qp_, RcQp::Create(probe->context_, probe->pd_, probe->cq_, 1));
  XRCM_RETURN_IF_ERROR(probe->qp_.Modify(ReceiveQpToInit(local)));
  return probe;
}

ProbeOffer Probe::offer() const {
  return {qp_.qpn(), psn_, reinterpret_cast<uintptr_t>(memory_.written), mr_.rkey()};
}

Status Probe::Serve(const Path& path, const PortAddress& remote, const ProbeOffer& initiator) {
  const Status ready = qp_.Modify(ReceiveQpToRtr(path, {initiator.qpn, initiator.psn}, Timers{}));
  if (!ready.ok()) return Failed(remote, ready.error());
  return {};
}

Result<std::chrono::nanoseconds> Probe::Run(const Path& path, const PortAddress& remote,
                                            const ProbeOffer& responder,
                                            Clock::time_point deadline) {
  XRCM_RETURN_IF_ERROR(Serve(path, remote, responder));
  Clock::duration round_trip{};
  const Status done = [&]() -> Status {
    XRCM_RETURN_IF_ERROR(qp_.Modify(SendQpToRts(path, psn_, Timers{})));
    // Small first, so that a failure of the large ones points at their size.
    const Clock::time_point start = Clock::now();
    XRCM_RETURN_IF_ERROR(Transfer(IBV_WR_RDMA_READ, memory_.read, 8, responder, deadline));
    round_trip = Clock::now() - start;

    arc4random_buf(memory_.written, kBytes);
    XRCM_RETURN_IF_ERROR(Transfer(IBV_WR_RDMA_WRITE, memory_.written, kBytes, responder, deadline));
    XRCM_RETURN_IF_ERROR(Transfer(IBV_WR_RDMA_READ, memory_.read, kBytes, responder, deadline));
    if (std::memcmp(memory_.written, memory_.read, kBytes) != 0) {
      return Error{EBADMSG, "the bytes read back differ from those written"};
    }
    return {};
  }();
  if (!done.ok()) return Failed(remote, done.error());
  return std::chrono::nanoseconds(round_trip);
}

Status Probe::Transfer(ibv_wr_opcode opcode, uint8_t* buffer, uint32_t length,
                       const ProbeOffer& target, Clock::time_point deadline) {
  const std::string step = (opcode == IBV_WR_RDMA_READ ? "RDMA read of " : "RDMA write of ") +
                           std::to_string(length) + " bytes";
  const Error silence{
      ETIMEDOUT, step + " got no answer. " +
                     (length < kBytes ? kSilence : "Small packets pass; check the switches' MTU")};
  ibv_sge piece{reinterpret_cast<uintptr_t>(buffer), length, mr_.lkey()};
  ibv_send_wr request{.sg_list = &piece, .num_sge = 1, .opcode = opcode};
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.rdma = {target.address, target.rkey};
  ibv_send_wr* refused = nullptr;
  if (const int result = ibv_post_send(qp_.get(), &request, &refused); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "post an " + step);
  }

  const Clock::time_point start = Clock::now();
  ibv_wc completion{};
  int polled = 0;
  while ((polled = ibv_poll_cq(cq_.get(), 1, &completion)) == 0) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return silence;
    if (now - start > kSpin) std::this_thread::sleep_for(kNap);
  }
  if (polled < 0) return Error{EIO, "polling for an " + step + " failed"};
  if (completion.status == IBV_WC_RETRY_EXC_ERR) return silence;
  if (completion.status != IBV_WC_SUCCESS) {
    return Error{EIO, step + " failed: " + ibv_wc_status_str(completion.status)};
  }
  return {};
}

Error Probe::Failed(const PortAddress& remote, const Error& cause) const {
  return {cause.code, "probe on " + DescribeEnds(local_, remote) + ": " + cause.message};
}

}  // namespace xrcm::verbs
