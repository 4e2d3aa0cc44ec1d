/* One process offers a buffer, and another writes into it with RDMA.
 *
 *   cc put.c $(pkg-config --cflags --libs xrcm) -o put
 *   xrcm-sim up -- sh -c 'xrcm-sim on n1 -- ./put & xrcm-sim on n0 -- ./put n1 hello; wait'
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xrcm/xrcm.h>

enum { kBytes = 64 };

/* What the target publishes with its queue. */
struct window {
  uint64_t address;
  uint64_t rkey;
};

static void fail(const char* why) {
  fprintf(stderr, "put: %s\n", why);
  exit(1);
}

static void check(int code) {
  if (code != 0) fail(xrcm_last_error());
}

static void offer(struct xrcm_domain* domain) {
  /* The queue first, and then memory that others may write. */
  struct xrcm_queue* queue;
  check(xrcm_create_queue(domain, NULL, &queue));
  static char buffer[kBytes + 1];
  struct ibv_mr* mr =
      ibv_reg_mr(xrcm_pd(domain), buffer, kBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  if (mr == NULL) fail("cannot register the buffer; check `ulimit -l`");

  /* A write with immediate data takes a receive, which needs no buffer. */
  check(xrcm_post_receive(queue, &(struct ibv_recv_wr){0}, NULL));
  const struct window window = {(uintptr_t)buffer, mr->rkey};
  check(xrcm_publish(queue, 0, 0, &window, sizeof window));

  struct ibv_wc wc;
  int count;
  for (;;) {
    if ((count = ibv_poll_cq(xrcm_queue_cq(queue), 1, &wc)) == 0) continue;
    if (count < 0 || wc.status != IBV_WC_WR_FLUSH_ERR) break;
    /* A connection ended in the middle of a message, and gave the receive back. */
    check(xrcm_post_receive(queue, &(struct ibv_recv_wr){0}, NULL));
  }
  if (count < 0 || wc.status != IBV_WC_SUCCESS) fail("the receive failed");
  printf("%s got %s\n", xrcm_node(domain), buffer);
  check(xrcm_destroy_queue(queue));
  ibv_dereg_mr(mr);
}

static void put(struct xrcm_domain* domain, const char* node, const char* text) {
  struct xrcm_endpoint* endpoint;
  struct xrcm_destination* target;
  check(xrcm_create_endpoint(domain, NULL, &endpoint));
  check(xrcm_resolve(endpoint, &(struct xrcm_address){node, 0, 0}, 1, XRCM_CONNECT, 0, &target));
  struct window window;
  size_t length;
  const void* data = xrcm_destination_data(target, &length);
  if (length != sizeof window) fail("that queue offers no buffer");
  memcpy(&window, data, length);

  struct ibv_send_wr wr = {.sg_list = &(struct ibv_sge){(uintptr_t)text, strlen(text), 0},
                           .num_sge = 1,
                           .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                           .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                           .wr.rdma = {window.address, window.rkey}};
  struct xrcm_completion done;
  int result;
  while ((result = xrcm_post(target, &wr, NULL)) == EAGAIN) xrcm_poll(endpoint, &done, 1);
  check(result);
  while ((result = xrcm_poll(endpoint, &done, 1)) == 0) {
  }
  if (result < 0) fail(xrcm_last_error());
  if (done.verdict != XRCM_VERDICT_DELIVERED) fail(xrcm_verdict_str(done.verdict));
  check(xrcm_destroy_endpoint(endpoint));
}

int main(int argc, char** argv) {
  if (argc != 1 && (argc != 3 || strlen(argv[2]) > kBytes)) {
    fail("usage: put [NODE TEXT], with a text of at most 64 bytes");
  }
  struct xrcm_domain* domain;
  check(xrcm_open_domain("put-example", O_CREAT, NULL, &domain));
  argc == 1 ? offer(domain) : put(domain, argv[1], argv[2]);
  check(xrcm_close_domain(domain));
  return 0;
}
