/* The receiving end of a request: its checks, its effect, and the receive that it takes. */
#include "data_path.h"

/* Takes the next receive of the SRQ, or else of the QP. Returns its segments, or NULL. */
const void *th_take_receive(struct th_qp *qp, struct th_srq *srq, struct mlx5_cqe64 *entry,
			    const void **end)
{
	const struct mlx5_wqe_srq_next_seg *link;
	u16 left;

	entry->sop_drop_qpn = cpu_to_be32(qp->ib.qp_num);
	/* The field named srqn holds the library's index: of the SRQ for XRC, else of the QP. */
	entry->srqn =
		cpu_to_be32(qp->ib.qp_type == IB_QPT_XRC_TGT ? srq->user_index : qp->user_index);
	if (!srq) {
		const void *at;

		if (!qp->recv_entries || qp->taken == (u16)th_read_record(&qp->record, RECV_POSTED))
			return NULL;
		entry->wqe_counter = cpu_to_be16(qp->taken);
		at = qp->ring.at + qp->taken++ % qp->recv_entries * qp->recv_stride;
		*end = at + qp->recv_stride;
		return at;
	}

	left = th_read_record(&srq->record, RECV_POSTED) - srq->taken;
	if (!left)
		return NULL;
	link = srq->ring.at + srq->next * srq->stride;
	entry->wqe_counter = cpu_to_be16(srq->next);
	srq->next = be16_to_cpu(link->next_wqe_index) % srq->entries;
	srq->taken++;
	if (left - 1 < (int)srq->limit) {
		struct ib_event event = { .device = srq->ib.device,
					  .element.srq = &srq->ib,
					  .event = IB_EVENT_SRQ_LIMIT_REACHED };

		srq->limit = 0;
		srq->ib.event_handler(&event, srq->ib.srq_context);
	}
	*end = (const void *)link + srq->stride;
	return link + 1;
}

/* Breaks the responder, and returns what the sender will see. */
static int refuse(struct th_qp *peer, enum ib_event_type event, int syndrome)
{
	th_raise_qp_event(peer, event);
	th_fail_qp(peer);
	return syndrome;
}

/* A send, or a write with immediate data, whose target is already in request->other. */
static int deliver(struct th_qp *qp, struct th_qp *peer, struct th_srq *srq, struct ib_pd *pd,
		   struct th_request *request)
{
	bool xrc = peer->ib.qp_type == IB_QPT_XRC_TGT;
	struct mlx5_cqe64 entry = {
		.byte_cnt = cpu_to_be32(request->local.length),
		.slid = cpu_to_be16(th_device(qp->ib.device)->lid),
		.flags_rqpn = cpu_to_be32(qp->attr.ah_attr.sl << 24 |
					  (xrc ? srq->number : qp->ib.qp_num)),
		.immediate = request->control.imm,
	};
	u8 kind = request->remote		      ? MLX5_CQE_RESP_WR_IMM :
		  request->opcode == MLX5_OPCODE_SEND ? MLX5_CQE_RESP_SEND :
							MLX5_CQE_RESP_SEND_IMM;
	const void *end, *segments = th_take_receive(peer, srq, &entry, &end);
	int syndrome = DONE;

	if (!segments)
		return NOT_READY;
	if (!request->remote &&
	    !th_add_segments(&request->other, pd, segments, end, IB_ACCESS_LOCAL_WRITE))
		syndrome = FAILED(LOCAL_PROT);
	else if (request->other.length < request->local.length)
		syndrome = FAILED(LOCAL_LENGTH);
	else
		th_copy(&request->other, &request->local);

	if (!th_complete(th_cq(xrc ? srq->ib.ext.cq : peer->ib.recv_cq), peer, &entry, kind,
			 syndrome, request->control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED))
		return FAILED(REMOTE_OP);
	if (!syndrome)
		return DONE;
	th_fail_qp(peer);
	return syndrome == FAILED(LOCAL_LENGTH) ? FAILED(REMOTE_INVAL_REQ) : FAILED(REMOTE_OP);
}

static void do_atomic(struct th_request *request)
{
	u64 *word = request->other.pieces[0].iov_base;
	u64 operand = be64_to_cpu(request->atomic->swap_add);

	if (request->opcode == MLX5_OPCODE_ATOMIC_FA)
		request->old_value = atomic64_fetch_add(operand, (atomic64_t *)word);
	else
		request->old_value =
			cmpxchg64(word, be64_to_cpu(request->atomic->compare), operand);
	request->other.pieces[0].iov_base = &request->old_value;
	th_copy(&request->local, &request->other);
}

int th_respond(struct th_qp *qp, struct th_qp *peer, struct th_request *request)
{
	struct th_srq *srq = peer->ib.srq ? th_srq(peer->ib.srq) : NULL;
	enum ib_mtu mtu = min(qp->attr.path_mtu, peer->attr.path_mtu);
	int right = request->atomic			     ? IB_ACCESS_REMOTE_ATOMIC :
		    request->opcode == MLX5_OPCODE_RDMA_READ ? IB_ACCESS_REMOTE_READ :
							       IB_ACCESS_REMOTE_WRITE;
	struct ib_pd *pd;
	u64 address;

	if (peer->ib.qp_type == IB_QPT_XRC_TGT) {
		srq = xa_load(&th_device(peer->ib.device)->srqs, request->srqn);
		if (!srq || srq->ib.srq_type != IB_SRQT_XRC || srq->ib.ext.xrc.xrcd != peer->xrcd)
			return refuse(peer, IB_EVENT_QP_ACCESS_ERR, FAILED(REMOTE_INVAL_REQ));
	}
	if (qp->attr.path_mtu != peer->attr.path_mtu &&
	    request->local.length > ib_mtu_enum_to_int(mtu))
		return refuse(peer, IB_EVENT_QP_REQ_ERR, FAILED(REMOTE_INVAL_REQ));
	if (!request->remote)
		return deliver(qp, peer, srq, srq ? srq->ib.pd : peer->ib.pd, request);

	/* An XRC target has no PD, so keys are checked against that of the SRQ. */
	pd = peer->ib.qp_type == IB_QPT_XRC_TGT ? srq->ib.pd : peer->ib.pd;
	address = be64_to_cpu(request->remote->raddr);
	if (!(peer->attr.qp_access_flags & right) || (request->atomic && address % 8) ||
	    (right != IB_ACCESS_REMOTE_WRITE && !peer->attr.max_dest_rd_atomic))
		return refuse(peer, IB_EVENT_QP_REQ_ERR, FAILED(REMOTE_INVAL_REQ));
	if (!th_add_region(&request->other, pd, be32_to_cpu(request->remote->rkey), address,
			   request->atomic ? 8 : request->local.length, right))
		return refuse(peer, IB_EVENT_QP_ACCESS_ERR, FAILED(REMOTE_ACCESS));

	if (request->opcode == MLX5_OPCODE_RDMA_WRITE_IMM)
		return deliver(qp, peer, srq, pd, request);
	if (request->atomic)
		do_atomic(request);
	else if (right == IB_ACCESS_REMOTE_READ)
		th_copy(&request->local, &request->other);
	else
		th_copy(&request->other, &request->local);
	return DONE;
}
