#include "sim/softhca/lib/remote_memory.h"

#include <sched.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <thread>

#include "sim/softhca/lib/context.h"

namespace softhca {
namespace {

Copied CopyFailure(const ContextRecord& owner, int error) {
  if (error == ESRCH || owner.Ended()) return Copied::kGone;
  if (error == ENOKEY) return Copied::kRefused;
  Warn("cannot reach the registered memory of process %d: %s. %s", owner.pid, std::strerror(error),
       error == EPERM
           ? "Both ends must be able to open /proc/self/mem"
           : "Memory is not really pinned here, so it must stay accessible while it is registered");
  return Copied::kFailed;
}

}  // namespace

RemoteMemory::RemoteMemory(Context& context)
    : context_(context), knows_pids_(PidNamespace() == context.arena().fabric().pid_namespace) {}

Copied RemoteMemory::Copy(const Target& target, const ibv_sge& remote, uint32_t access, char* local,
                          bool read) {
  ContextRecord& owner = *context_.arena().At<ContextRecord>(target.owner);
  bool direct = knows_pids_;
  for (uint32_t done = 0; done < remote.length;) {
    const uint32_t left = remote.length - done;
    const ibv_sge rest = {remote.addr + done, direct ? left : std::min(left, kLongestBrokeredCopy),
                          remote.lkey};
    const auto translate = [&] {
      return context_.arena().Translate(*target.device, rest.lkey, target.pd, rest.addr, left,
                                        access);
    };
    // After an exec or an exit, its pid names other memory.
    if (owner.Ended()) return Copied::kGone;

    char* const theirs = translate();
    Transfer& transfer = Begin(owner);
    transfer.segment = {theirs, rest.length};
    transfer.key = rest.lkey;
    ssize_t moved = 0;
    int error = 0;
    // Checked again, now that the owner can see the transfer.
    if (theirs == nullptr || translate() != theirs || !target.queue.header().alive) {
      error = ENOKEY;
    } else if (direct) {
      const iovec ours = {local + done, rest.length};
      moved = (read ? process_vm_readv : process_vm_writev)(owner.pid, &ours, 1, &transfer.segment,
                                                            1, 0);
      if (moved < 0 && errno == EFAULT) error = EFAULT;
      direct = moved >= 0;
    } else {
      const CopyRequest copy = {rest, reinterpret_cast<uintptr_t>(local + done), access, read};
      error =
          context_.Command({.op = Op::kCopy, .pd = target.pd, .sink = target.sink, .copy = copy})
              .error;
      moved = rest.length;
    }
    transfer.ticket.store(0, std::memory_order_release);
    if (error != 0) return CopyFailure(owner, error);
    if (moved > 0) done += moved;
  }
  return Copied::kDone;
}

Transfer& RemoteMemory::Begin(ContextRecord& owner) {
  const uint64_t ticket = uint64_t{context_.page()} << 32 | ++last_ticket_;
  while (true) {
    for (uint32_t index = 0; Transfer & transfer : owner.transfers) {
      ++index;
      uint32_t used = owner.transfers_used;
      while (used < index && !owner.transfers_used.compare_exchange_weak(used, index)) {
      }
      uint64_t free = 0;
      if (transfer.ticket.compare_exchange_strong(free, ticket)) return transfer;
    }
    sched_yield();
  }
}

void RemoteMemory::Revoke(std::optional<uint32_t> key) {
  ContextRecord& record = context_.record();
  for (Transfer& transfer : std::span(record.transfers, record.transfers_used)) {
    const uint64_t ticket = transfer.ticket;
    if (ticket == 0 || (key && transfer.key != *key)) continue;
    std::atomic_ref(transfer.segment.iov_len).store(0);
    // The kernel may have read the iovec already. A stopped process is not inside that call.
    while (transfer.ticket == ticket) {
      const Reply reply =
          context_.Command({.op = Op::kIsStopped, .page = static_cast<Page>(ticket >> 32)});
      if (reply.error != 0 || reply.number != 0) break;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace softhca
