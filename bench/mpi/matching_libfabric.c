/* matching.h over the provider itself. */
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "matching.h"

static struct fid_domain* domain;
static struct fid_ep* endpoint;
static struct fid_cq* cq;
static fi_addr_t self;

static void Check(ssize_t result) {
  if (result >= 0) return;
  fprintf(stderr, "libfabric: %s\n", fi_strerror((int)-result));
  exit(1);
}

void Open(void) {
  struct fi_info* const hints = fi_allocinfo();
  hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("xrcm");
  struct fi_info* info;
  struct fid_fabric* fabric;
  struct fid_av* addresses;
  Check(fi_getinfo(FI_VERSION(1, 11), NULL, NULL, 0, hints, &info));
  Check(fi_fabric(info->fabric_attr, &fabric, NULL));
  Check(fi_domain(fabric, info, &domain, NULL));
  Check(fi_av_open(domain, &(struct fi_av_attr){0}, &addresses, NULL));
  Check(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
  Check(fi_endpoint(domain, info, &endpoint, NULL));
  Check(fi_ep_bind(endpoint, &addresses->fid, 0));
  Check(fi_ep_bind(endpoint, &cq->fid, FI_SEND | FI_RECV));
  Check(fi_enable(endpoint));
  char name[256];
  Check(fi_getname(&endpoint->fid, name, &(size_t){sizeof name}));
  Check(fi_av_insert(addresses, name, 1, &self, 0, NULL));
}

void Send(int tag) {
  ssize_t result;
  while ((result = fi_tinject(endpoint, &tag, sizeof tag, self, tag)) == -FI_EAGAIN) {
    fi_cq_read(cq, NULL, 0);
  }
  Check(result);
}

void Post(int tag) {
  Check(fi_trecv(endpoint, &inbox[tag], sizeof *inbox, NULL, self, tag, 0, &inbox[tag]));
}

void AwaitReceive(int tag) {
  struct fi_cq_entry entry;
  ssize_t result;
  while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) continue;
  Check(result);
  Check(entry.op_context == &inbox[tag] ? 0 : -FI_EOTHER);
}

void Close(void) { Check(fi_close(&endpoint->fid)); }
