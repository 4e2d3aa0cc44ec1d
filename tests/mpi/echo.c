/* A client and a server that know only a host name and a port number, as the man pages describe
 * them.
 *
 *   echo SERVICE          answers each message with its own text, and ends after "quit"
 *   echo SERVICE NODE     sends each line of its input, and prints the answer or the error
 */

#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct fid_fabric* fabric;
static struct fid_domain* domain;
static struct fid_av* av;
static struct fid_cq* cq;
static struct fid_ep* ep;
static int cq_fd;

#define CHECK(call) Check((call), #call)
static void Check(ssize_t result, const char* call) {
  if (result >= 0) return;
  printf("%s: %s\n", call, fi_strerror((int)-result));
  exit(1);
}

static struct fi_info* Open(const char* node, const char* service) {
  struct fi_info *hints = fi_allocinfo(), *info = NULL;
  hints->caps = FI_MSG | FI_SOURCE | FI_SOURCE_ERR;
  hints->ep_attr->type = FI_EP_RDM;
  CHECK(fi_getinfo(FI_VERSION(1, 9), node, service, node == NULL ? FI_SOURCE : 0, hints, &info));
  fi_freeinfo(hints);
  struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
  struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
  CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
  CHECK(fi_domain(fabric, info, &domain, NULL));
  CHECK(fi_av_open(domain, &av_attr, &av, NULL));
  CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
  CHECK(fi_control(&cq->fid, FI_GETWAIT, &cq_fd));
  CHECK(fi_endpoint(domain, info, &ep, NULL));
  CHECK(fi_ep_bind(ep, &av->fid, 0));
  CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
  CHECK(fi_enable(ep));
  return info;
}

/* Sleeps until the next completion, and gives its error or 0. It inserts a sender that is new. */
static int Complete(fi_addr_t* source) {
  struct fi_cq_entry entry;
  struct fid* waited = &cq->fid;
  ssize_t result = 0;
  while ((result = fi_cq_readfrom(cq, &entry, 1, source)) == -FI_EAGAIN) {
    struct pollfd readable = {.fd = cq_fd, .events = POLLIN};
    if (fi_trywait(fabric, &waited, 1) == FI_SUCCESS) poll(&readable, 1, -1);
  }
  if (result != -FI_EAVAIL) return result < 0 ? (int)-result : 0;
  struct fi_cq_err_entry error = {0};
  CHECK(fi_cq_readerr(cq, &error, 0));
  if (error.err == FI_EADDRNOTAVAIL)
    return fi_av_insert(av, error.err_data, 1, source, 0, NULL) != 1;
  printf("error: %s\n", fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
  return error.err;
}

static void Serve(void) {
  char text[100] = "";
  while (strcmp(text, "quit\n") != 0) {
    fi_addr_t client = FI_ADDR_NOTAVAIL;
    CHECK(fi_recv(ep, text, sizeof(text), NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(-Complete(&client));
    CHECK(fi_inject(ep, text, sizeof(text), client));
  }
}

static void Ask(const void* address) {
  fi_addr_t server = FI_ADDR_NOTAVAIL, source = FI_ADDR_NOTAVAIL;
  CHECK(fi_av_insert(av, address, 1, &server, 0, NULL) - 1);
  char text[100] = "", answer[100] = "";
  while (fgets(text, sizeof(text), stdin) != NULL) {
    CHECK(fi_send(ep, text, sizeof(text), NULL, server, NULL));
    if (Complete(&source) != 0) continue;
    CHECK(fi_recv(ep, answer, sizeof(answer), NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(-Complete(&source));
    printf("%s: %s", source == server ? "server" : "stranger", answer);
  }
}

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) return 2;
  setlinebuf(stdout);
  struct fi_info* const info = Open(argv[2], argv[1]);
  puts("ready");
  if (argc == 2) {
    Serve();
  } else {
    Ask(info->dest_addr);
  }
  CHECK(fi_close(&ep->fid));
  CHECK(fi_close(&cq->fid));
  CHECK(fi_close(&av->fid));
  CHECK(fi_close(&domain->fid));
  CHECK(fi_close(&fabric->fid));
  fi_freeinfo(info);
  return 0;
}
