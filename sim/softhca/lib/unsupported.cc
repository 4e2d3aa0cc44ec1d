// The calls that softhca refuses. The real libraries would crash on its objects, so every call that
// takes one is defined. None looks at its arguments, so none declares them.

#include <cerrno>

namespace {

using AnyObject = void*;

int RefuseWithErrno() { return errno = EOPNOTSUPP; }

}  // namespace

#define GIVES_NULL(name) \
  extern "C" AnyObject name() { return RefuseWithErrno(), nullptr; }
#define GIVES_ERRNO(name) \
  extern "C" int name() { return RefuseWithErrno(); }
#define GIVES_MINUS_ONE(name) \
  extern "C" int name() { return RefuseWithErrno(), -1; }
#define GIVES_NOTHING(name) \
  extern "C" void name() {}

GIVES_NULL(ibv_create_ah)
GIVES_NULL(ibv_create_ah_from_wc)
GIVES_NULL(ibv_import_device)
GIVES_NULL(ibv_import_dm)
GIVES_NULL(ibv_import_mr)
GIVES_NULL(ibv_import_pd)
GIVES_NULL(ibv_reg_dmabuf_mr)
GIVES_NULL(verbs_open_device)

GIVES_ERRNO(ibv_attach_mcast)
GIVES_ERRNO(ibv_destroy_ah)
GIVES_ERRNO(ibv_detach_mcast)
GIVES_ERRNO(ibv_query_ece)
GIVES_ERRNO(ibv_resize_cq)
GIVES_ERRNO(ibv_set_ece)

GIVES_MINUS_ONE(ibv_init_ah_from_wc)
GIVES_MINUS_ONE(ibv_rereg_mr)  // IBV_REREG_MR_ERR_INPUT: the region is still valid.
GIVES_MINUS_ONE(ibv_resolve_eth_l2_from_gid)

GIVES_NOTHING(ibv_unimport_dm)
GIVES_NOTHING(ibv_unimport_mr)
GIVES_NOTHING(ibv_unimport_pd)

GIVES_MINUS_ONE(rdma_get_remote_ece)
GIVES_MINUS_ONE(rdma_join_multicast)
GIVES_MINUS_ONE(rdma_join_multicast_ex)
GIVES_MINUS_ONE(rdma_leave_multicast)
GIVES_MINUS_ONE(rdma_set_local_ece)
