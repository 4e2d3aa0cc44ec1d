/* The sending end: reads requests from a send queue, retries them, and completes them. */
#include "data_path.h"

/* Requests that one QP runs before the next has its turn. */
#define BURST 64

/* The QP at the other end, if it would both hear and be heard. */
static struct th_qp *find_peer(struct th_qp *qp)
{
	struct th_device *here = th_device(qp->ib.device);
	struct th_device *there = th_device_at(rdma_ah_get_dlid(&qp->attr.ah_attr));
	struct th_qp *peer = there ? xa_load(&there->qps, qp->attr.dest_qp_num) : NULL;

	if (!peer || here->down || there->down ||
	    peer->ib.qp_type != (qp->ib.qp_type == IB_QPT_RC ? IB_QPT_RC : IB_QPT_XRC_TGT) ||
	    (peer->attr.qp_state != IB_QPS_RTR && peer->attr.qp_state != IB_QPS_RTS) ||
	    rdma_ah_get_dlid(&peer->attr.ah_attr) != here->lid ||
	    peer->attr.dest_qp_num != qp->ib.qp_num || peer->attr.pkey_index != qp->attr.pkey_index)
		return NULL;
	return peer;
}

static void fetch(struct th_qp *qp, struct th_request *request)
{
	const void *ring = qp->ring.at + qp->recv_entries * qp->recv_stride;
	unsigned int i;

	memcpy(request->bytes, ring + qp->sent % qp->send_blocks * TH_BLOCK, TH_BLOCK);
	request->opcode = be32_to_cpu(request->control.opmod_idx_opcode);
	request->size = clamp(16 * (be32_to_cpu(request->control.qpn_ds) & 0xff), 16u,
			      (u32)TH_SEND_WQE_MAX);
	for (i = 1; i * TH_BLOCK < request->size; i++)
		memcpy(request->bytes + i * TH_BLOCK,
		       ring + (qp->sent + i) % qp->send_blocks * TH_BLOCK, TH_BLOCK);
	request->remote = NULL;
	request->atomic = NULL;
	request->local.count = request->local.length = 0;
	request->other.count = request->other.length = 0;
}

/* A request is 16-byte segments: control, [SRQ number], [remote address], [operands], data. */
static int parse(struct th_qp *qp, struct th_request *request)
{
	void *at = request->bytes + 16, *end = request->bytes + request->size;
	int access = 0;
	u32 first;

	if (qp->ib.qp_type == IB_QPT_XRC_INI) {
		request->srqn = be32_to_cpup(at) & TH_24_BITS;
		at += 16;
	}
	switch (request->opcode) {
	case MLX5_OPCODE_ATOMIC_CS:
	case MLX5_OPCODE_ATOMIC_FA:
		request->atomic = at + 16;
		fallthrough;
	case MLX5_OPCODE_RDMA_READ:
		access = IB_ACCESS_LOCAL_WRITE;
		fallthrough;
	case MLX5_OPCODE_RDMA_WRITE:
	case MLX5_OPCODE_RDMA_WRITE_IMM:
		request->remote = at;
		at += request->atomic ? 32 : 16;
		break;
	case MLX5_OPCODE_SEND:
	case MLX5_OPCODE_SEND_IMM:
		break;
	default:
		return FAILED(LOCAL_QP_OP);
	}

	/* The bytes past the end are left from an earlier request, perhaps another process's. */
	if (at > end)
		return FAILED(LOCAL_QP_OP);

	first = at < end ? be32_to_cpup(at) : 0;
	if (first & MLX5_INLINE_SEG) {
		first &= ~MLX5_INLINE_SEG;
		if (access || first > end - at - 4)
			return FAILED(LOCAL_QP_OP);
		request->local.pieces[request->local.count++] = (struct kvec){ at + 4, first };
		request->local.length = first;
	} else if (!th_add_segments(&request->local, qp->ib.pd, at, end, access)) {
		return FAILED(LOCAL_PROT);
	}
	return request->local.length > TH_MAX_MESSAGE ? FAILED(LOCAL_LENGTH) : DONE;
}

static int attempt(struct th_qp *qp, struct th_request *request)
{
	int result = parse(qp, request), ahead;
	struct th_qp *peer = find_peer(qp);
	u32 packets;

	if (result)
		return result;
	if (!peer)
		return SILENCE;
	ahead = sign_extend32(qp->attr.sq_psn - peer->attr.rq_psn, 23);
	if (ahead > 0)
		return SILENCE;
	if (peer->attr.qp_state == IB_QPS_RTR && !peer->established)
		th_raise_qp_event(peer, IB_EVENT_COMM_EST);
	peer->established = true;

	packets = DIV_ROUND_UP(request->local.length, ib_mtu_enum_to_int(qp->attr.path_mtu)) ?: 1;
	/* A PSN that is behind marks a duplicate, which is acknowledged and dropped. */
	if (!ahead) {
		result = th_respond(qp, peer, request);
		if (result)
			return result;
		th_device(peer->ib.device)->delivered_bytes += request->local.length;
		peer->attr.rq_psn = (peer->attr.rq_psn + packets) & TH_24_BITS;
	}
	qp->attr.sq_psn = (qp->attr.sq_psn + packets) & TH_24_BITS;
	return DONE;
}

/* The pause that an RNR timer's code asks for: 10, 20, 30, 40, 60, 80, 120 us and so on. */
static u64 rnr_pause_ns(unsigned int code)
{
	code = code ?: 32;
	return code == 1 ? 10000 : (code % 2 ? 30000ull : 20000ull) << (code / 2 - 1);
}

/* Returns the reason again while retries remain, and then the error. */
static int wait_or_give_up(struct th_qp *qp, int reason)
{
	const struct ib_qp_attr *attr = &qp->attr;
	u64 waited;

	if (qp->waiting != reason)
		qp->waiting_since = ktime_get();
	qp->waiting = reason;
	waited = ktime_get() - qp->waiting_since;
	if (reason == SILENCE)
		return attr->timeout && waited >=
						(attr->retry_cnt + 1) * (4096ull << attr->timeout) ?
			       FAILED(TRANSPORT_RETRY_EXC) :
			       reason;
	return attr->rnr_retry != 7 &&
			       waited >= attr->rnr_retry *
						 rnr_pause_ns(find_peer(qp)->attr.min_rnr_timer) ?
		       FAILED(RNR_RETRY_EXC) :
		       reason;
}

/* Runs, or flushes, the QP's first request. Returns whether there was one and it has ended. */
static bool run_request(struct th_qp *qp)
{
	static struct th_request request; /* Too large for the stack; th_lock covers it. */
	struct mlx5_cqe64 entry = {};
	int result;

	if (!qp->send_blocks || qp->sent == (u16)th_read_record(&qp->record, SEND_POSTED))
		return false;
	fetch(qp, &request);
	result = qp->attr.qp_state == IB_QPS_ERR ? FAILED(WR_FLUSH) : attempt(qp, &request);
	if (result < 0)
		result = wait_or_give_up(qp, result);
	if (result < 0)
		return false;
	if (result)
		th_fail_qp(qp);

	entry.srqn = cpu_to_be32(qp->user_index);
	entry.byte_cnt = cpu_to_be32(request.local.length);
	entry.sop_drop_qpn = cpu_to_be32(request.opcode << 24 | qp->ib.qp_num);
	entry.wqe_counter = cpu_to_be16(qp->sent);
	qp->sent += DIV_ROUND_UP(request.size, TH_BLOCK);
	qp->waiting = 0;
	if (result || request.control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
		th_complete(th_cq(qp->ib.send_cq), qp, &entry, MLX5_CQE_REQ, result, false);
	return true;
}

static bool flush_receive(struct th_qp *qp)
{
	struct mlx5_cqe64 entry = {};
	const void *end;

	if (qp->attr.qp_state != IB_QPS_ERR || qp->ib.qp_type != IB_QPT_RC ||
	    !th_take_receive(qp, NULL, &entry, &end))
		return false;
	th_complete(th_cq(qp->ib.recv_cq), qp, &entry, MLX5_CQE_RESP_SEND, FAILED(WR_FLUSH), false);
	return true;
}

/* Returns whether it did anything. */
bool th_run_qp(struct th_qp *qp)
{
	int done = 0;

	if (qp->attr.qp_state == IB_QPS_RTS || qp->attr.qp_state == IB_QPS_ERR)
		while (done < BURST && (run_request(qp) || flush_receive(qp)))
			done++;
	return done;
}
