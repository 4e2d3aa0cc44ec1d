#include "provider/shm/local_peer.h"

#include <sys/eventfd.h>
#include <sys/uio.h>

#include "provider/common/log.h"

namespace xrcm::ofi::shm {

void LocalPeer::SendWakeUp(uint64_t wake_up) {
  constexpr char kAnyByte[1] = {};
  const int code = socket ? socket.Send(kAnyByte) : eventfd_write(own_event_fd, 1);
  // A full socket has wake-ups enough, and a closed one needs none.
  if (code == 0 || code == EAGAIN || code == EPIPE) answered_wake_up = wake_up;
}

void LocalPeer::WithdrawMemory() {
  if (state != State::kOpen) return;
  is_memory_withdrawn = true;
  out.ring().allows_reads = false;
  // The application's next stores to its buffers must not pass that one.
  OrderStoresBeforeLoads();
}

// A close alone would go unnoticed if a child from a raw clone(2) still had the socket.
void LocalPeer::HangUp() {
  if (state != State::kOpen && state != State::kWelcomed) return;
  WithdrawMemory();
  state = State::kHungUp;
  if (socket) socket.StopSending();
}

const char* LocalPeer::ReadMemory(void* into, uint64_t address, size_t size) {
  static constexpr char kRefused[] =
      "the kernel does not let this process read the sender's memory";
  static constexpr char kWithdrawn[] = "the sender does not offer its memory";
  if (kernel_refuses_reads) return kRefused;
  if (!in.ring().allows_reads) return kWithdrawn;

  // One call reads from one address space. So the id proves that the bytes are the peer's, and not
  // those of a process that has taken its pid, or of a program that it has executed since.
  uint64_t found_id = 0;
  const iovec local[] = {{&found_id, sizeof(found_id)}, {into, size}};
  const iovec remote[] = {{reinterpret_cast<void*>(id_address), sizeof(found_id)},
                          {reinterpret_cast<void*>(address), size}};
  const ssize_t copied = process_vm_readv(pid, local, 2, remote, 2, 0);
  if (found_id != id) {
    FI_INFO(&provider, FI_LOG_EP_DATA,
            "cannot read process %d (%s): its messages take two copies\n", pid,
            copied < 0 ? fi_strerror(errno) : "it is not the peer");
    kernel_refuses_reads = true;
    return kRefused;
  }
  if (copied != static_cast<ssize_t>(sizeof(found_id) + size)) return "the range cannot be read";
  // The sender clears this before it gives any buffer back unread.
  OrderStoresBeforeLoads();
  return in.ring().allows_reads ? nullptr : kWithdrawn;
}

}  // namespace xrcm::ofi::shm
