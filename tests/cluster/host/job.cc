#include "tests/cluster/host/job.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace xrcm::probe {
namespace {

// A close that fails for lack of memory leaves its object usable, so it can be tried again.
template <typename Handle>
void Close(int (*close)(Handle*), Handle* handle, const char* what) {
  if (handle == nullptr) return;
  int code = ENOMEM;
  while (code == ENOMEM) code = close(handle);
  Require(code, what);
}

}  // namespace

void Require(int code, const char* what) {
  if (code == 0) return;
  std::fprintf(stderr, "%s: %s: %s\n", what, std::strerror(code), xrcm_last_error());
  _exit(1);
}

int WriteTo(xrcm_endpoint* endpoint, const xrcm_address& address, bool may_block) {
  xrcm_destination* to = nullptr;
  const int flags = may_block ? XRCM_CONNECT : XRCM_LAZY;
  if (const int code = xrcm_resolve(endpoint, &address, 1, flags, 0, &to)) return code;
  for (bool posted = false;; poll(nullptr, 0, may_block ? 0 : 1)) {
    ibv_send_wr wr{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    if (!posted) {
      const int code = xrcm_post(to, &wr, nullptr);
      if (code != 0 && code != EAGAIN) return code;
      posted = code == 0;
    }
    xrcm_completion done;
    const int count = xrcm_poll(endpoint, &done, 1);
    if (count < 0) return -count;
    if (count == 1) return done.verdict == XRCM_VERDICT_DELIVERED ? 0 : EIO;
  }
}

int RunJob(const char* name, bool may_block) {
  xrcm_domain* domain = nullptr;
  xrcm_queue* queue = nullptr;
  xrcm_endpoint* endpoint = nullptr;
  xrcm_address address{};
  // Small rings, so that many jobs fit within the limit on locked memory.
  const xrcm_queue_options few_receives{.size = sizeof few_receives, .depth = 4};
  const xrcm_endpoint_options few_sends{.size = sizeof few_sends, .depth = 4, .cq_entries = 16};
  int code = xrcm_open_domain(name, O_CREAT, nullptr, &domain);
  if (code == 0) code = xrcm_create_queue(domain, &few_receives, &queue);
  if (code == 0) code = xrcm_publish(queue, XRCM_ANY_RANK, 0, "data", 4);
  if (code == 0) code = xrcm_queue_address(queue, &address);
  if (code == 0) code = xrcm_create_endpoint(domain, &few_sends, &endpoint);
  if (code == 0) code = WriteTo(endpoint, address, may_block);
  Close(xrcm_destroy_endpoint, endpoint, "destroy the endpoint");
  Close(xrcm_destroy_queue, queue, "destroy the queue");
  Close(xrcm_close_domain, domain, "close the domain");
  return code;
}

}  // namespace xrcm::probe
