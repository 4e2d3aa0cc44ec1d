/* libxrcm, the client of the XRC connection manager. <xrcm/client.h> is the same in C++.
 *
 * Open a domain, publish a queue, resolve a destination, post. The client guide has the details.
 *
 * A call returns 0 or a positive errno, unless it says otherwise, and EINVAL for a null argument;
 * xrcm_last_error() then has the sentence. Null options, and fields that are 0, mean the defaults.
 * Set a struct's `size` to its sizeof. A close or destroy that fails leaves the object usable.
 *
 * Any thread may use a domain or a queue. An endpoint and its destinations belong to one thread at
 * a time. In the child of a fork, calls on inherited handles fail with ECHILD, and the parent is
 * unaffected. The child can open domains of its own.
 */
#ifndef XRCM_XRCM_H_
#define XRCM_XRCM_H_

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define XRCM_NAME_MAX 255        /* Bytes in the name of a domain, a node or a rail. */
#define XRCM_DATA_MAX 256        /* Bytes that a queue can publish. */
#define XRCM_RAILS_MAX 64        /* Rails that a node can have. */
#define XRCM_ANY_RANK UINT32_MAX /* For xrcm_publish: the daemon picks the rank. */

struct xrcm_domain;
struct xrcm_queue;
struct xrcm_endpoint;
struct xrcm_destination;

/* The library's release, such as "0.1.0". */
const char* xrcm_version(void);
/* Why this thread's last failed call failed. Valid until its next one fails. */
const char* xrcm_last_error(void);
/* Whether this process was forked from one that had used the library, and may hold its handles. */
int xrcm_forked(void);

/* Domains. */

struct xrcm_options {
  size_t size;
  const char* socket; /* Default: $XRCM_SOCKET, else /run/xrcm/xrcmd.sock. */
  /* Default: $XRCM_RAIL, else the daemon's first. Where that variable is "all" or a list, the
   * default is the first rail that it names. */
  const char* rail;
  /* The caller's own, on the rail's device. Its asynchronous events are left to the caller. */
  struct ibv_context* context;
  struct ibv_pd* pd;   /* The caller's own; it implies its context. */
  uint32_t timeout_ms; /* The deadline of each call that waits. Default: 30000. */
  uint32_t reserved;   /* 0. */
  /* A hint that this process will send to this many nodes, and be sent to from as many. Their QPs
   * are then created in the background, from now on. At most 65536. Default: $XRCM_EXPECTED_NODES,
   * else the number of nodes to connect ahead. */
  uint32_t expected_nodes;
  uint32_t reserved2; /* 0. */
  /* A hint that this process will send to these nodes, as a hostlist such as "n[01-16]". The first
   * endpoint starts to connect to them, except this node. Default: $XRCM_CONNECT_AHEAD, else none.
   */
  const char* connect_ahead;
};

/* The local port, with what it takes to connect a QP by hand. */
struct xrcm_port {
  size_t size;
  union ibv_gid gid;
  enum ibv_mtu mtu;
  uint16_t lid; /* 0 on RoCE. */
  uint16_t pkey_index;
  uint8_t port_num;
  uint8_t gid_index;
  uint8_t link_layer; /* IBV_LINK_LAYER_INFINIBAND or IBV_LINK_LAYER_ETHERNET. */
  uint8_t active;
  uint32_t reserved;
};

/* The launch's name: $XRCM_DOMAIN, else the PMIx namespace, else Slurm's job.step.restart.
 * ENOENT if there is none; ENAMETOOLONG if `size` is too small. */
int xrcm_default_domain(char* name, size_t size);

struct xrcm_rail {
  size_t size;
  char name[XRCM_NAME_MAX + 1];
  char device[IBV_SYSFS_NAME_MAX]; /* Empty if there is an error. */
  uint32_t port_num;
  int error; /* Why it cannot be used just now, such as ENETDOWN or ENODEV; else 0. */
};

/* Lists the rails that `options.rail`, or else $XRCM_RAIL, selects: one name, or several with
 * commas between them, in that order; or with "all" or no setting, all of the node's, in the
 * daemon's order. It fills in up to `capacity` of them, and gives their full number in `count`. Set
 * `size` in the first; `rails` may be null if `capacity` is 0. ENODEV for a name that the node
 * lacks, EINVAL for one that is empty or repeated, ECONNREFUSED (no daemon). Since 0.2. */
int xrcm_list_rails(const struct xrcm_options* options, struct xrcm_rail* rails, size_t capacity,
                    size_t* count);

struct xrcm_node_info {
  size_t size;
  char name[XRCM_NAME_MAX + 1];
  uint32_t draining; /* 1 while the node refuses new domains. */
  uint32_t reserved;
};

/* Asks the daemon about its node, without opening a domain. ECONNREFUSED (no daemon). Since 0.2. */
int xrcm_query_node(const struct xrcm_options* options, struct xrcm_node_info* node);

/* `oflag` is 0, O_CREAT or O_CREAT | O_EXCL, as in open(2): ENOENT, EEXIST. Also ECONNREFUSED (no
 * daemon), ENODEV, ENOSYS (no XRC), ENETDOWN, EDQUOT, EBUSY (the node is draining). */
int xrcm_open_domain(const char* name, int oflag, const struct xrcm_options* options,
                     struct xrcm_domain** out);
/* Unregisters the caller from all its receive QPs. EBUSY while it has queues or endpoints. */
int xrcm_close_domain(struct xrcm_domain* domain);

/* These last as long as the domain. NULL for a null domain, as with all accessors. */
struct ibv_context* xrcm_context(struct xrcm_domain* domain);
struct ibv_xrcd* xrcm_xrcd(struct xrcm_domain* domain);
struct ibv_pd* xrcm_pd(struct xrcm_domain* domain);
const char* xrcm_domain_name(struct xrcm_domain* domain);
const char* xrcm_node(struct xrcm_domain* domain);
int xrcm_query_port(struct xrcm_domain* domain, struct xrcm_port* port);

/* Receive QPs, for connections made by hand. A number that is not that of a receive QP of this
 * domain gives EINVAL. A QP lives as long as any client is registered. */

/* Creates a QP in RESET and registers the caller. */
int xrcm_create_rcv_qp(struct xrcm_domain* domain, uint32_t* qpn);
/* As ibv_modify_qp. RTR is enough to receive. */
int xrcm_modify_rcv_qp(struct xrcm_domain* domain, uint32_t qpn, const struct ibv_qp_attr* attr,
                       int mask);
/* As ibv_query_qp. It reads every attribute from the device, whatever the mask. */
int xrcm_query_rcv_qp(struct xrcm_domain* domain, uint32_t qpn, struct ibv_qp_attr* attr, int mask,
                      struct ibv_qp_init_attr* init_attr);
/* A second call changes nothing. */
int xrcm_reg_rcv_qp(struct xrcm_domain* domain, uint32_t qpn);
/* EINVAL if the caller is not registered. The last one destroys the QP, and gives ETIMEDOUT if the
 * device has not stopped it in time; the daemon then keeps trying. */
int xrcm_unreg_rcv_qp(struct xrcm_domain* domain, uint32_t qpn);

/* Queues: where messages arrive. */

struct xrcm_address {
  const char* node;
  uint32_t rank;
  uint32_t index; /* Tells the queues of one rank apart. */
};

struct xrcm_queue_options {
  size_t size;
  uint32_t depth;   /* Receives that can be posted. Default: 1024. */
  uint32_t max_sge; /* Default: 1. */
  /* Where receives complete; those that succeed have the queue's SRQ number in `wc.src_qp`. It may
   * be shared with other queues and with an endpoint. Default: a CQ of the queue's own. */
  struct ibv_cq* cq;
  struct ibv_pd* pd; /* Of the buffers, and of remote keys. Default: the domain's. */
};

/* EINVAL for sizes past the device's limits; EDQUOT. */
int xrcm_create_queue(struct xrcm_domain* domain, const struct xrcm_queue_options* options,
                      struct xrcm_queue** out);
/* Withdraws the queue, and drops its pending completions.
 *
 * If the queue shares an endpoint's CQ, call this on that endpoint's thread. The CQ's other
 * completions move into the endpoint: poll them before you connect, or destroy the endpoint.
 *
 * If it shares a CQ that has no endpoint, mlx5 keeps its completions, and each fails the poll that
 * meets it. Poll that CQ empty, one entry at a time, before you create another QP or queue. */
int xrcm_destroy_queue(struct xrcm_queue* queue);
/* The same, for when that fails because the daemon is down. It does not wait: requests to the queue
 * fail from now on, and the daemon is told when it returns, if the domain is still open. */
int xrcm_abandon_queue(struct xrcm_queue* queue);
/* As ibv_post_srq_recv, but `bad_wr` may be null. A receive that completes with IBV_WC_WR_FLUSH_ERR
 * holds no message, and the queue is fine: a connection ended half-way through one. Post it again.
 */
int xrcm_post_receive(struct xrcm_queue* queue, struct ibv_recv_wr* wr,
                      struct ibv_recv_wr** bad_wr);
/* Lets others resolve the queue and read `data`, which may be null if `length` is 0. Post receives
 * first. EEXIST if a live queue of this node has that rank and index. */
int xrcm_publish(struct xrcm_queue* queue, uint32_t rank, uint32_t index, const void* data,
                 size_t length);
/* What others resolve, with the rank that the daemon picked. ENOENT until it is published. */
int xrcm_queue_address(struct xrcm_queue* queue, struct xrcm_address* address);
/* Asks for one XRCM_EVENT_QUEUE_LOW when fewer than `limit` receives remain. On a caller's context
 * it arrives there instead, as IBV_EVENT_SRQ_LIMIT_REACHED. */
int xrcm_arm_queue(struct xrcm_queue* queue, uint32_t limit);

struct ibv_srq* xrcm_queue_srq(struct xrcm_queue* queue);
struct ibv_cq* xrcm_queue_cq(struct xrcm_queue* queue);
uint32_t xrcm_queue_srqn(struct xrcm_queue* queue);

/* Endpoints: the sending side, with one QP for each node that it uses. */

/* The rings of CQs and QPs count against `ulimit -l`. Once this process's rings take a quarter of
 * that limit, the default `depth` of each further connection is 24 and the default `cq_entries`
 * 1023; past half, 11 and 255. So the defaults reach over 500 nodes within 8 MiB. Sizes that are
 * given never shrink, except to `reduced_depth` and `least_depth`. */
struct xrcm_endpoint_options {
  size_t size;
  uint32_t depth;      /* Requests in flight to one node. Default: 255. */
  uint32_t max_sge;    /* Default: 1. */
  uint32_t max_inline; /* Bytes. Default: 64. */
  /* Requests in flight to all nodes, and so the most CQ entries that the endpoint takes.
   * Default: 4096, or half of the caller's CQ. */
  uint32_t cq_entries;
  /* A CQ serves at most one endpoint (EBUSY), and any queues and QPs of the caller's; only
   * xrcm_poll may poll it. It must not be single-threaded, since the library destroys QPs on a
   * thread of its own. Default: a CQ of the endpoint's own. */
  struct ibv_cq* cq;
  struct ibv_pd* pd; /* Of local keys. Default: the domain's. */
  /* The depth of a further connection once the rings take a quarter of `ulimit -l`, and half. Each
   * is at most the one before it, which is also its default if that one was given. */
  uint32_t reduced_depth;
  uint32_t least_depth;
};

/* EINVAL for sizes that the device refuses; xrcm_last_error() names the most that would fit. It
 * keeps no QP, but makes one on trial for unusually large sizes. */
int xrcm_create_endpoint(struct xrcm_domain* domain, const struct xrcm_endpoint_options* options,
                         struct xrcm_endpoint** out);
/* Frees its destinations too. It waits only for the device to finish with this endpoint's own QPs,
 * and not for a daemon, a peer or another endpoint. Requests in flight are cut off without a
 * completion: see xrcm_flush. */
int xrcm_destroy_endpoint(struct xrcm_endpoint* endpoint);
/* The options in effect, defaults included. A connection may get less than a default `depth`. */
int xrcm_query_endpoint(struct xrcm_endpoint* endpoint, struct xrcm_endpoint_options* options);
/* For sleeping, beside the CQ's channel: readable when xrcm_poll has work that no CQ entry
 * announces. Do not read or close it. Returns -1 on failure. */
int xrcm_endpoint_fd(struct xrcm_endpoint* endpoint);

enum xrcm_flags {
  /* Return at once. xrcm_poll does the work, in one batch for all the calls since the last poll. */
  XRCM_NOWAIT = 1 << 0,
  /* A queue that is not published gives ENOENT. By default it is waited for. */
  XRCM_MUST_EXIST = 1 << 1,
  /* Connect too. By default the first post does, and no QP exists until then. */
  XRCM_CONNECT = 1 << 2,
  /* Only note the address. The first post, or xrcm_connect, resolves it. */
  XRCM_LAZY = 1 << 3,
  /* Also ask which other ranks have published on the node. See xrcm_destination_neighbours. */
  XRCM_LIST_NEIGHBOURS = 1 << 4
};

/* Gives a destination for each address, and the error of the first that failed: EHOSTUNREACH
 * (unknown node), ETIMEDOUT, ENOENT, or those of xrcm_connect. `out` is filled even then, unless
 * the arguments are refused. A `timeout_ms` of 0 means the domain's. Time in which the work waits
 * for an xrcm_poll does not count against it.
 *
 * A destination stands for one queue, never for a later one at its address. Until it has failed,
 * resolving its address gives the same handle again without asking the daemon. */
int xrcm_resolve(struct xrcm_endpoint* endpoint, const struct xrcm_address* addresses, size_t count,
                 int flags, uint32_t timeout_ms, struct xrcm_destination** out);
/* Makes destinations of one endpoint ready for posts. `flags` is 0 or XRCM_NOWAIT. Errors are
 * ETIMEDOUT, ENETDOWN, EDQUOT or either device's; EAGAIN says that requests of an earlier
 * connection must be polled first. */
int xrcm_connect(struct xrcm_destination* const* destinations, size_t count, int flags,
                 uint32_t timeout_ms);
/* Gives up the connection to a node, once xrcm_poll has seen its requests complete. It does not
 * wait. The destinations stay valid, and the next post connects again. */
int xrcm_disconnect(struct xrcm_endpoint* endpoint, const char* node);
/* Undoes one resolve; the last frees the handle. That is optional: it goes with its endpoint.
 * Requests in flight still complete, with a handle that is valid until the next poll. */
int xrcm_release(struct xrcm_destination* destination);

/* Treat any value that you do not know as XRCM_STATE_CONNECTING. */
enum xrcm_state {
  XRCM_STATE_UNRESOLVED, /* XRCM_LAZY, and not used yet. */
  XRCM_STATE_RESOLVING,
  XRCM_STATE_RESOLVED,   /* Not connected. */
  XRCM_STATE_CONNECTING, /* Or being repaired. */
  XRCM_STATE_READY,
  XRCM_STATE_UNREACHABLE, /* The connection failed. A later post or connect tries again. */
  XRCM_STATE_FAILED       /* For good: the resolve failed, or the queue or the domain is gone. */
};

/* As of the last poll. It makes no system call. */
enum xrcm_state xrcm_destination_state(struct xrcm_destination* destination);
/* Why it is unreachable or has failed, else 0. EPIPE says that its queue is gone. */
int xrcm_destination_error(struct xrcm_destination* destination);
int xrcm_destination_address(struct xrcm_destination* destination, struct xrcm_address* address);
/* What its owner published. NULL until it is resolved. */
const void* xrcm_destination_data(struct xrcm_destination* destination, size_t* length);
/* After a resolve with XRCM_LIST_NEIGHBOURS: the other ranks on the destination's node that had
 * published a queue with the same index. It is a hint for resolving them in one batch, and may be
 * incomplete. If one batch resolves several destinations on a node, only the first gets the list.
 * The array is valid for as long as the destination. */
const uint32_t* xrcm_destination_neighbours(struct xrcm_destination* destination, size_t* count);
/* A pointer of the caller's, at first NULL. */
void xrcm_set_user_data(struct xrcm_destination* destination, void* user_data);
void* xrcm_user_data(struct xrcm_destination* destination);
/* The send QP, or NULL unless it is ready. Valid until the endpoint's next call. Post through
 * xrcm_post only. */
struct ibv_qp* xrcm_destination_qp(struct xrcm_destination* destination);
/* As ibv_query_qp, on that QP. ENOTCONN unless it is ready. */
int xrcm_query_qp(struct xrcm_destination* destination, struct ibv_qp_attr* attr, int mask,
                  struct ibv_qp_init_attr* init_attr);

/* The data path. On a healthy connection it makes no system call or allocation and takes no
 * lock. It never blocks, unless the process cannot start the library's second thread. If memory
 * runs out while an endpoint changes its state, it gives ENOMEM from then on, completes nothing
 * more, and can only be destroyed. */

/* As ibv_post_send, but `bad_wr` may be null. It fills in `remote_srqn`. Requests need not be
 * signalled. EAGAIN means "poll, then try again": the QP is full, or is being connected or
 * repaired; it leaves xrcm_last_error alone. A list may be posted only in part, even if it is
 * shorter than `depth`. Other errors are the device's, or those of xrcm_destination_error. */
int xrcm_post(struct xrcm_destination* destination, struct ibv_send_wr* wr,
              struct ibv_send_wr** bad_wr);

/* Treat any value that you do not know as XRCM_VERDICT_UNKNOWN. */
enum xrcm_verdict {
  XRCM_VERDICT_NONE,          /* Not a request of this endpoint: a receive on a shared CQ, say. */
  XRCM_VERDICT_DELIVERED,     /* It succeeded. */
  XRCM_VERDICT_GONE,          /* The destination's queue no longer exists. */
  XRCM_VERDICT_REJECTED,      /* The destination refused it: a bad key, or too long. */
  XRCM_VERDICT_NOT_DELIVERED, /* It had no effect, and is safe to post again. */
  XRCM_VERDICT_UNKNOWN,       /* It may or may not have taken effect. */
  XRCM_VERDICT_CUT            /* Likewise, but xrcm_cut_connection ended it, and no fault. */
};

struct xrcm_completion {
  struct ibv_wc wc;                     /* With the caller's `wr_id`. */
  struct xrcm_destination* destination; /* NULL with XRCM_VERDICT_NONE. */
  enum xrcm_verdict verdict;
  uint32_t reserved;
};

/* Takes up to `max` completions, and advances resolves, connects and repairs. Returns their number,
 * or a NEGATIVE errno. Every request that fails completes, signalled or not. The requests to one
 * node complete in the order of their posts; after a failure, posts to that node give EAGAIN until
 * the last of its verdicts has been taken. Once the device has gone, requests in flight complete
 * as unknown, and after that it gives -ESTALE. */
int xrcm_poll(struct xrcm_endpoint* endpoint, struct xrcm_completion* completions, int max);
/* 0 if every request, signalled or not, has finished. Else EAGAIN: poll, then ask again. */
int xrcm_flush(struct xrcm_endpoint* endpoint);

/* The requests in flight to one node, as of the last poll. An unsignalled request counts until a
 * later one has completed. */
struct xrcm_in_flight {
  size_t size;
  uint32_t to_node;
  uint32_t to_destination; /* Those of them that are for the destination asked about. */
  /* Whom the oldest is for. NULL if there is none, or the QP has failed. */
  struct xrcm_destination* oldest;
  enum ibv_wr_opcode oldest_opcode;
  /* The attempts that have failed so far, while the connection is being made or repaired. */
  uint32_t failed_connects;
};

/* A send to a queue that has no receive posted is retried for ever, and holds up all later requests
 * to that node. These two let the caller find such a send, and get rid of it. Since 0.2. */
int xrcm_query_in_flight(struct xrcm_destination* destination, struct xrcm_in_flight* in_flight);
/* Moves the QP to the destination's node to ERR, and connects again. What has not finished then
 * completes with XRCM_VERDICT_CUT. ENOTCONN if there is no working QP. */
int xrcm_cut_connection(struct xrcm_destination* destination);
/* "gone", "not delivered" and so on. */
const char* xrcm_verdict_str(enum xrcm_verdict verdict);

/* Events. Reading them is optional. Ignore the types that you do not know. */

enum xrcm_event_type {
  XRCM_EVENT_DESTINATION_GONE = 1, /* endpoint, destination, address */
  XRCM_EVENT_CONNECTION_LOST,      /* endpoint, address.node, error */
  XRCM_EVENT_CONNECTION_REPAIRED,  /* endpoint, address.node */
  XRCM_EVENT_QUEUE_LOW,            /* queue */
  XRCM_EVENT_RECEIVE_QP,           /* qpn, verbs_event */
  XRCM_EVENT_PORT_CHANGED,         /* error: ENETDOWN or 0 */
  XRCM_EVENT_DEVICE_ERROR,         /* verbs_event, and queue if it concerns one */
  XRCM_EVENT_DOMAIN_LOST,          /* error: ESTALE. Destroy everything and close the domain. */
  XRCM_EVENT_OVERFLOW              /* More than 4096 were unread, and some were dropped. */
};

/* Fields that the type does not list are 0. Freeing a handle drops the unread events about it. */
struct xrcm_event {
  size_t size;
  enum xrcm_event_type type;
  int error;
  struct xrcm_queue* queue;
  struct xrcm_endpoint* endpoint;
  struct xrcm_destination* destination;
  struct xrcm_address address; /* Its `node` lasts as long as the domain. */
  uint32_t qpn;
  enum ibv_event_type verbs_event;
  const char* message; /* In words. Valid until this thread takes its next event. */
};

/* Takes the oldest event. With none it gives EAGAIN, without a system call or a lock. */
int xrcm_next_event(struct xrcm_domain* domain, struct xrcm_event* event);
/* Readable while there is an event. Do not read or close it. Returns -1 on failure. */
int xrcm_event_fd(struct xrcm_domain* domain);

#ifdef __cplusplus
}
#endif

#endif /* XRCM_XRCM_H_ */
