/* What a process is told: completions, completion events and the events of QPs. */
#include "data_path.h"

void th_raise_qp_event(struct th_qp *qp, enum ib_event_type type)
{
	struct ib_event event = { .device = qp->ib.device, .element.qp = &qp->ib, .event = type };

	/* For an XRC target this is the core's handler, which offers it to every handle. */
	if (qp->ib.event_handler)
		qp->ib.event_handler(&event, qp->ib.qp_context);
}

void th_fail_qp(struct th_qp *qp)
{
	bool takes_from_srq = qp->ib.srq || qp->ib.qp_type == IB_QPT_XRC_TGT;

	if (qp->attr.qp_state != IB_QPS_ERR && takes_from_srq)
		th_raise_qp_event(qp, IB_EVENT_QP_LAST_WQE_REACHED);
	qp->attr.qp_state = IB_QPS_ERR;
}

/* Takes a new request for an event, and sends the event once a completion is newer than it. */
bool th_notify(struct th_cq *cq)
{
	__be32 *word = (__be32 *)cq->record.at + CQ_ARM;
	u32 newest;

	if (READ_ONCE(*word) != TH_NO_ARM) {
		u32 arm = be32_to_cpu(xchg(word, TH_NO_ARM));

		cq->armed = true;
		cq->solicited_only = arm & MLX5_CQ_DB_REQ_NOT_SOL;
		cq->armed_at = arm;
	}
	newest = cq->solicited_only ? cq->solicited_head : cq->head;
	if (!cq->armed || sign_extend32(newest - cq->armed_at, 23) <= 0)
		return false;
	cq->armed = false;
	cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
	return true;
}

/* Returns false if the CQ has overrun, which is fatal to the QP. */
bool th_complete(struct th_cq *cq, struct th_qp *qp, struct mlx5_cqe64 *entry, u8 kind,
		 int syndrome, bool solicited)
{
	/* A 128-byte entry has these 64 at its end. */
	struct mlx5_cqe64 *slot = cq->ring.at + (cq->head % cq->entries + 1) * cq->stride - 64;
	u32 unread = (cq->head - th_read_record(&cq->record, CQ_CONSUMED)) & TH_24_BITS;

	if (unread >= cq->ib.cqe && !cq->overrun) {
		struct ib_event event = { .device = cq->ib.device,
					  .element.cq = &cq->ib,
					  .event = IB_EVENT_CQ_ERR };

		cq->overrun = true;
		cq->ib.event_handler(&event, cq->ib.cq_context);
	}
	if (cq->overrun) {
		if (qp->attr.qp_state != IB_QPS_ERR)
			th_raise_qp_event(qp, IB_EVENT_QP_FATAL);
		th_fail_qp(qp);
		return false;
	}
	if (syndrome) {
		kind = kind == MLX5_CQE_REQ ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
		((struct mlx5_err_cqe *)entry)->syndrome = syndrome;
	}
	/* The last byte hands the entry over. Its low bit flips with each lap of the ring. */
	memcpy(slot, entry, offsetof(struct mlx5_cqe64, op_own));
	smp_store_release(&slot->op_own, kind << 4 | (cq->head / cq->entries & 1));
	cq->head++;
	if (solicited || syndrome)
		cq->solicited_head = cq->head;
	th_notify(cq);
	return true;
}
