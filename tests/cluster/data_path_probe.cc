// Counts the system calls, allocations and locks of the library's post and poll, as JSON.
//
// Once connected, the device's post and poll are replaced by two that do none of these, so all that
// is counted is the library's. A control makes one of each, to show that the counters work.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <mutex>

#include "xrcm/client.h"

namespace {

struct Counts {
  int system_calls, allocations, locks;
};
thread_local volatile Counts counts;

constexpr size_t kRing = 1024;
ibv_wc completions[kRing];
size_t posted = 0, polled = 0;

int PostToNowhere(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr**) {
  for (; wr != nullptr; wr = wr->next) {
    if ((wr->send_flags & IBV_SEND_SIGNALED) == 0) continue;
    completions[posted++ % kRing] = {.wr_id = wr->wr_id, .qp_num = qp->qp_num};
  }
  return 0;
}

int PollNowhere(ibv_cq*, int max, ibv_wc* out) {
  int count = 0;
  while (count < max && polled < posted) out[count++] = completions[polled++ % kRing];
  return count;
}

// From here on, this thread's system calls only raise SIGSYS, but for output and exit.
bool TrapSystemCalls() {
  std::signal(SIGSYS, [](int) { counts.system_calls = counts.system_calls + 1; });
  sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 5, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 4, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 0, 2),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, STDOUT_FILENO, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{std::size(rules), rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

void PrintAndClear(int delivered, int full) {
  char line[200];
  const int length = std::snprintf(
      line, sizeof line,
      R"({"delivered": %d, "full": %d, "system_calls": %d, "allocations": %d, "locks": %d})"
      "\n",
      delivered, full, counts.system_calls, counts.allocations, counts.locks);
  if (write(STDOUT_FILENO, line, length) != length) _exit(1);
  counts.system_calls = 0;
  counts.allocations = 0;
  counts.locks = 0;
}

}  // namespace

// The sanitizer has its own.
#ifndef __SANITIZE_ADDRESS__
extern "C" void* __libc_malloc(size_t);  // NOLINT(bugprone-reserved-identifier)
extern "C" void* malloc(size_t size) {
  counts.allocations = counts.allocations + 1;
  return __libc_malloc(size);
}

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static auto* const real =
      reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  counts.locks = counts.locks + 1;
  return real(mutex);
}
#endif

int main() {  // NOLINT(bugprone-exception-escape)
  xrcm::Domain domain = xrcm::Domain::Open({.name = "probe"}).value();
  xrcm::Queue queue = domain.CreateQueue().value();
  xrcm::Endpoint endpoint = domain.CreateEndpoint().value();
  const xrcm::Destination self = endpoint.Resolve(queue.Publish(0).value()).value();
  xrcm::Completion slots[16];
  endpoint.Poll(slots);
  domain.context()->ops.post_send = PostToNowhere;
  domain.context()->ops.poll_cq = PollNowhere;
  if (!TrapSystemCalls()) return 1;
  PrintAndClear(0, 0);

  // Signalled or not, alone or chained, until the QP is full, and many times round its ring.
  int delivered = 0, full = 0;
  for (int round = 0; round < 40; ++round) {
    ibv_send_wr second{.opcode = IBV_WR_SEND};
    ibv_send_wr first{.next = round % 4 < 2 ? nullptr : &second,
                      .opcode = IBV_WR_SEND,
                      .send_flags = round % 2 == 0 ? unsigned{IBV_SEND_SIGNALED} : 0U};
    int code = 0;
    while (code == 0) code = endpoint.Post(self, &first);
    full += code == EAGAIN ? 1 : 0;
    while (!endpoint.Flush()) delivered += static_cast<int>(endpoint.Poll(slots).size());
    endpoint.Poll(slots);
    if (domain.NextEvent() || self.state() != XRCM_STATE_READY) _exit(1);
  }
  PrintAndClear(delivered, full);

  // The control: this call of the library locks and allocates.
  (void)endpoint.Resolve({std::string(100, 'n')}, {.flags = XRCM_LAZY});
  getppid();
  PrintAndClear(0, 0);
  _exit(0);
}
