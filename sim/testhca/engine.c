/*
 * The thread that stands in for the adapter. It watches the doorbell records, and carries out each
 * send request at both ends at once. There are no packets.
 */
#include <linux/delay.h>
#include <linux/kthread.h>

#include "data_path.h"

/* The thread's nap doubles from the first to the second while it finds nothing. */
#define SHORTEST_NAP_US 100
#define LONGEST_NAP_US 10000

static struct task_struct *engine;
static LIST_HEAD(watched_cqs);
static LIST_HEAD(watched_qps);

void th_watch_cq(struct th_cq *cq)
{
	/* A first request for an event writes 0, which could not be told from a new record. */
	((__be32 *)cq->record.at)[CQ_ARM] = TH_NO_ARM;
	list_add_tail(&cq->link, &watched_cqs);
	wake_up_process(engine);
}

void th_watch_qp(struct th_qp *qp)
{
	list_add_tail(&qp->link, &watched_qps);
}

static int run(void *unused)
{
	unsigned int nap = SHORTEST_NAP_US;

	/* Like an adapter, it does not queue behind processes that spin on their CQs. */
	set_user_nice(current, MIN_NICE);
	while (!kthread_should_stop()) {
		bool busy = false;
		struct th_cq *cq;
		struct th_qp *qp;

		mutex_lock(&th_lock);
		list_for_each_entry(qp, &watched_qps, link)
			busy |= th_run_qp(qp);
		list_for_each_entry(cq, &watched_cqs, link)
			busy |= th_notify(cq);
		mutex_unlock(&th_lock);

		/* Every watched QP has a CQ, so with no CQ there is nothing to watch. */
		set_current_state(TASK_IDLE);
		if (list_empty(&watched_cqs) && !kthread_should_stop())
			schedule();
		__set_current_state(TASK_RUNNING);
		nap = busy ? SHORTEST_NAP_US : min(2 * nap, (u32)LONGEST_NAP_US);
		usleep_range_state(nap, nap + nap / 2, TASK_IDLE);
	}
	return 0;
}

int th_engine_start(void)
{
	engine = kthread_run(run, NULL, "testhca");
	return PTR_ERR_OR_ZERO(engine);
}

void th_engine_stop(void)
{
	kthread_stop(engine);
}
