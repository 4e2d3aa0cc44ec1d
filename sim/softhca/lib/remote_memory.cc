#include "sim/softhca/lib/remote_memory.h"

#include <sched.h>
#include <sys/uio.h>

#include <cstring>
#include <span>
#include <thread>

#include "sim/softhca/lib/context.h"

namespace softhca {
namespace {

constexpr size_t kMaxOpenMemories = 64;

Copied CopyFailure(const ContextRecord& owner, int error) {
  if (error == ESRCH || owner.Ended()) return Copied::kGone;
  Warn("cannot reach the registered memory of process %d: %s. %s", owner.pid, std::strerror(error),
       error == EPERM ? "Both ends must run as one user"
                      : "Memory is not pinned here, so it must stay mapped while it is registered");
  return Copied::kFailed;
}

}  // namespace

RemoteMemory::RemoteMemory(Context& context)
    : context_(context), knows_pids_(PidNamespace() == context.arena().fabric().pid_namespace) {}

Copied RemoteMemory::Copy(const Target& target, const ibv_sge& remote, uint32_t access, char* local,
                          bool read) {
  ContextRecord& owner = *context_.arena().At<ContextRecord>(target.owner);
  bool by_pid = knows_pids_;
  for (size_t done = 0; done < remote.length;) {
    const size_t left = remote.length - done;
    const auto translate = [&] {
      return context_.arena().Translate(*target.device, remote.lkey, target.pd, remote.addr + done,
                                        left, access);
    };
    // After an exec or an exit, its pid names other memory.
    if (owner.Ended()) return Copied::kGone;
    int error = 0;
    const std::shared_ptr<Fd> memory = by_pid ? nullptr : OpenMemory(target.owner, &error);
    if (error != 0) return CopyFailure(owner, error);

    char* const theirs = translate();
    const iovec ours = {local + done, left};
    Transfer& transfer = Begin(owner);
    transfer.segment = by_pid ? iovec{theirs, left} : ours;
    transfer.key = remote.lkey;
    // Checked again, now that the owner can see the transfer.
    if (theirs == nullptr || translate() != theirs || !target.queue.header().alive) {
      transfer.ticket = 0;
      return owner.Ended() ? Copied::kGone : Copied::kRefused;
    }
    const ssize_t moved = by_pid ? (read ? process_vm_readv : process_vm_writev)(
                                       owner.pid, &ours, 1, &transfer.segment, 1, 0)
                                 : (read ? preadv : pwritev)(memory->get(), &transfer.segment, 1,
                                                             reinterpret_cast<off_t>(theirs));
    error = errno;
    const bool emptied = std::atomic_ref(transfer.segment.iov_len).load() == 0;
    transfer.ticket.store(0, std::memory_order_release);

    if (moved > 0) {
      done += moved;
    } else if (moved == 0) {
      if (!emptied && !by_pid) return Copied::kGone;
    } else if (by_pid && error != EFAULT) {
      by_pid = false;
    } else {
      return CopyFailure(owner, error);
    }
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

std::shared_ptr<Fd> RemoteMemory::OpenMemory(Page owner, int* error) {
  const uint32_t serial = context_.arena().At<ContextRecord>(owner)->serial;
  const std::lock_guard lock(mutex_);
  if (const auto found = memories_.find(serial); found != memories_.end()) return found->second;
  auto memory = std::make_shared<Fd>();
  *error = context_.Command({.op = Op::kOpenMemory, .page = owner}, -1, memory.get()).error;
  if (*error != 0) return nullptr;
  if (memories_.size() >= kMaxOpenMemories) memories_.erase(memories_.begin());
  return memories_[serial] = memory;
}

}  // namespace softhca
