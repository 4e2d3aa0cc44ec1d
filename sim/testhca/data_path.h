/*
 * What the files of the data path share. Every function here needs th_lock.
 *
 * The formats come from the kernel's mlx5 headers. What happens on an error is a guess at an
 * adapter, and proves nothing about one.
 */
#ifndef TESTHCA_DATA_PATH_H
#define TESTHCA_DATA_PATH_H

#include <linux/mlx5/cq.h>
#include <linux/mlx5/qp.h>

#include "testhca.h"

#define MAX_PIECES (TH_SEND_WQE_MAX / 16)

/* The words of a doorbell record. */
enum { RECV_POSTED = 0, SEND_POSTED = 1, CQ_CONSUMED = 0, CQ_ARM = 1 };

/* An attempt ends with DONE, one of mlx5's error syndromes, or a reason to try again. */
enum { DONE = 0, SILENCE = -1, NOT_READY = -2 };
#define FAILED(name) MLX5_CQE_SYNDROME_##name##_ERR

/* Scattered memory, by kernel address. */
struct th_buffer {
	struct kvec pieces[MAX_PIECES];
	unsigned int count;
	u64 length;
};

/* A send request, copied out of its ring so that it neither wraps nor changes. */
struct th_request {
	union {
		struct mlx5_wqe_ctrl_seg control;
		u8 bytes[TH_SEND_WQE_MAX];
	};
	unsigned int size;
	u8 opcode;
	u32 srqn;
	u64 old_value; /* what an atomic found */
	const struct mlx5_wqe_raddr_seg *remote;
	const struct mlx5_wqe_atomic_seg *atomic;
	struct th_buffer local, other;
};

static inline u32 th_read_record(const struct th_memory *record, int word)
{
	const __be32 *words = record->at;

	return be32_to_cpu(smp_load_acquire(&words[word]));
}

/* completions.c */
void th_raise_qp_event(struct th_qp *qp, enum ib_event_type type);
bool th_notify(struct th_cq *cq);
bool th_complete(struct th_cq *cq, struct th_qp *qp, struct mlx5_cqe64 *entry, u8 kind,
		 int syndrome, bool solicited);

/* buffers.c */
bool th_add_region(struct th_buffer *buffer, struct ib_pd *pd, u32 key, u64 address, u64 length,
		   int access);
bool th_add_segments(struct th_buffer *buffer, struct ib_pd *pd, const void *at, const void *end,
		     int access);
void th_copy(const struct th_buffer *to, const struct th_buffer *from);

/* responder.c */
const void *th_take_receive(struct th_qp *qp, struct th_srq *srq, struct mlx5_cqe64 *entry,
			    const void **end);
int th_respond(struct th_qp *qp, struct th_qp *peer, struct th_request *request);

#endif
