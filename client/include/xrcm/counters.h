/* The counters that a runtime keeps for its node's daemon, which shows them in `xrcctl top` and
 * `xrcctl domain why`. They are memory that the daemon reads at any time, even while the process is
 * stopped. The runtime counts by adding to the fields. The library itself counts nothing.
 *
 * One thread at a time may write a set of counters or pass it to a call. The child of a fork may
 * only destroy those that it has inherited. This layout is also the format of the daemon's file: a
 * later release may only give a meaning to the reserved fields. Since 0.2.
 */
#ifndef XRCM_COUNTERS_H_
#define XRCM_COUNTERS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define XRCM_COUNTED_NODES 1020   /* Entries in `nodes`. */
#define XRCM_COUNTED_NAME_SIZE 72 /* Holds any node's name that the daemon accepts, and a NUL. */

struct xrcm_domain;

/* The traffic with all ranks of one node, since the counters were created. */
struct xrcm_traffic {
  uint64_t messages_sent;
  uint64_t bytes_sent;
  uint64_t messages_received;
  uint64_t bytes_received;
  uint64_t resends;
  uint64_t reserved[2];
  char node[XRCM_COUNTED_NAME_SIZE]; /* Set by the library. */
};

enum xrcm_operation {
  XRCM_OPERATION_NONE = 0,
  XRCM_OPERATION_RECEIVE = 1,
  XRCM_OPERATION_SEND = 2,
  XRCM_OPERATION_READ = 3,
  XRCM_OPERATION_WRITE = 4,
  XRCM_OPERATION_ATOMIC = 5,
};

/* An operation that has not completed. */
struct xrcm_wait {
  uint32_t operation; /* An xrcm_operation. */
  uint32_t rank;      /* The rank under which the peer has published its queue on `node`. */
  uint64_t since_ns;  /* On CLOCK_MONOTONIC. */
  uint64_t bytes;     /* The size of its buffer. */
  uint64_t reserved[4];
  char node[XRCM_COUNTED_NAME_SIZE]; /* Empty if any peer could complete it. */
};

struct xrcm_counters {
  /* The runtime keeps these three up to date, as far as it has them. */
  uint64_t unexpected_bytes; /* Held for messages that no receive has matched yet. */
  uint64_t pinned_bytes;     /* Of the whole process. */
  uint64_t polled_ns;        /* When the application last polled, on CLOCK_MONOTONIC. */
  uint64_t reserved[26];

  /* The library writes the rest, except for the numbers in `nodes`. */
  uint64_t client_id; /* 0 while no daemon sees them. */
  uint64_t node_count;
  uint64_t wait_serial; /* waits[wait_serial % 2] is current. The other may be half written. */
  struct xrcm_wait waits[2];
  struct xrcm_traffic nodes[XRCM_COUNTED_NODES];
};

/* Makes a set of counters, all 0, that no daemon sees yet. Its address never changes. */
int xrcm_create_counters(struct xrcm_counters** counters);
void xrcm_destroy_counters(struct xrcm_counters* counters);

/* Lets the daemon read them, as those of this open of the domain, until that is closed or lost.
 * They keep their values, and can then be shared through another. EBUSY: they or the domain are
 * sharing already. EOPNOTSUPP: the daemon has no room for them, as release 0.1.0 never has. The
 * counters stay usable whatever this returns. */
int xrcm_share_counters(struct xrcm_domain* domain, struct xrcm_counters* counters);

/* A node's entry, which the first call for that node adds. This takes a lock and searches, so keep
 * the result. It cannot fail: the first entry has no name, and stands for all nodes that do not
 * fit, and for a null or empty `node`. */
struct xrcm_traffic* xrcm_traffic_with(struct xrcm_counters* counters, const char* node);

/* Publishes the oldest operation that waits, or with null that none does. No lock. */
void xrcm_set_wait(struct xrcm_counters* counters, const struct xrcm_wait* wait);

#ifdef __cplusplus
}
#endif

#endif /* XRCM_COUNTERS_H_ */
