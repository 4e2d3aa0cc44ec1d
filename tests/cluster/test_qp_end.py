"""How a receive QP ends: it gives back the buffer of a half-received message, and counts as gone
only once the device has stopped it."""

import errno
import json
import time

import pytest

import by_hand as v
from harness import SHORT_TIMEOUT_MS, AllToAll, Rank, stopped

EVENT_LAST_WQE_REACHED = 16
LONG = 8000
LONGEST_WAIT = 0.05  # Seconds, for that event.


def receiver(cluster, node="n1", rank=1):
    """A rank with a single receive, so that it hears nothing more if that is lost."""
    target = Rank(cluster, node)
    target.srqn = target.create_queue(receives=1, size=LONG)["srqn"]
    target.address = target.publish(rank=rank)
    return target


def receives(cluster, node="n1"):
    status = cluster.status(node)
    return {"held": status["held_receives"], "lost": status["lost_receives"]}


def half_received_by_hand(cluster):
    """A rank on n1, and its receive QP that is in the middle of a message."""
    sender, target = Rank(cluster, "n0"), receiver(cluster)
    qpn = target.create_rcv_qp()
    v.connect_by_hand(sender, target, qpn)
    cluster.fault("lose-tail", "n1")
    assert v.send_by_hand(sender, target.srqn, "." * LONG) == v.WC_RETRY_EXC_ERR
    assert receives(cluster) == {"held": 1, "lost": 0}
    return target, qpn


def assert_flushed(cluster, target):
    cluster.wait_until(lambda: receives(cluster)["held"] == 0, "the QP to let go of the receive")
    assert receives(cluster)["lost"] == 0
    assert [message["status"] for message in target.receive(count=1)] == [v.WC_FLUSH_ERR]


@pytest.mark.asan
@pytest.mark.parametrize("case", ["created", "adopted", "no event"])
def test_a_repair_gives_the_half_filled_buffer_back(start_cluster, case):
    cluster = start_cluster(2, no_last_wqe="n1" if case == "no event" else None)
    sender, target = Rank(cluster, "n0"), receiver(cluster)
    destination = sender.reach(target)
    if case == "adopted":
        cluster.fault("kill-daemon", "n1")
    cluster.fault("lose-tail", "n1")
    assert sender.request(destination, length=LONG)["verdict"] == "unknown"
    sender.event("connection repaired", polling=True)
    assert_flushed(cluster, target)
    sender.send(destination, "after")
    assert target.texts(1) == ["after"]
    cluster.wait_for_objects("n1", recv_qps=1)


@pytest.mark.parametrize("end", ["unregister", "reset", "domain destroyed"])
def test_every_other_end_gives_it_back_too(cluster, end):
    target, qpn = half_received_by_hand(cluster)
    if end == "unregister":
        target.unreg_rcv_qp(qpn=qpn)
        assert cluster.objects("n1")["recv_qps"] == 0
    elif end == "reset":
        target.modify_rcv_qp(qpn=qpn, mask=v.STATE, attr={"qp_state": v.RESET})
        assert target.query_rcv_qp(qpn=qpn)["qp_state"] == v.RESET
    else:
        cluster.run("n1", "xrcctl", "domain", "destroy", "job")
        assert cluster.objects("n1")["recv_qps"] == 0
    assert_flushed(cluster, target)


@pytest.mark.parametrize("point", ["erase-qp.after", "release.stopped"])
def test_a_daemon_that_dies_in_a_release_leaves_the_flush_to_the_next(cluster, point):
    target, qpn = half_received_by_hand(cluster)
    cluster.fault("kill-daemon", "n1", env={"XRCMD_FAULT_POINT": point}, starts=1)
    target.unreg_rcv_qp(qpn=qpn)
    assert f"fault point {point}" in cluster.log("n1")
    assert receives(cluster)["held"] == 0
    assert_flushed(cluster, target)
    cluster.wait_for_objects("n1", recv_qps=0)


@pytest.mark.parametrize("adopted", [False, True], ids=["bad mask", "adopted"])
def test_a_reset_that_is_refused_leaves_the_qp_receiving(cluster, adopted):
    sender, target = Rank(cluster, "n0"), receiver(cluster)
    qpn = target.create_rcv_qp()
    v.connect_by_hand(sender, target, qpn)
    if adopted:
        cluster.fault("kill-daemon", "n1")
    refused = target.refusal("modify_rcv_qp", qpn=qpn, attr={"qp_state": v.RESET, "port_num": 1},
                             mask=v.STATE if adopted else v.STATE | v.PORT)
    assert refused.errno == (errno.EOPNOTSUPP if adopted else errno.EINVAL)
    assert v.send_by_hand(sender, target.srqn) == 0


def test_the_last_wqe_event_is_no_failure(cluster):
    sender, target = Rank(cluster, "n0"), receiver(cluster)
    qpn = target.create_rcv_qp()
    v.connect_by_hand(sender, target, qpn)
    target.modify_rcv_qp(qpn=qpn, mask=v.STATE, attr={"qp_state": v.ERR})
    target.event("receive qp", qpn=qpn, verbs_event=EVENT_LAST_WQE_REACHED)

    sender.send(sender.reach(target), "hello")
    sender.disconnect(node="n1")
    cluster.wait_until(lambda: sender.poll() == [] and cluster.objects("n1")["recv_qps"] == 1,
                       "the connection's QP to go")
    assert "failed" not in cluster.log("n1")
    assert target.events() == sender.events() == []


def create_in_rtr(owner, count):
    port, qpns = owner.port(), [owner.create_rcv_qp() for _ in range(count)]
    for qpn in qpns:
        owner.modify_rcv_qp(qpn=qpn, **v.to_init(port))
        owner.modify_rcv_qp(qpn=qpn, **v.to_rtr(port, port, 1))
    return qpns


def test_a_release_waits_for_the_event_and_no_longer(start_cluster):
    cluster = start_cluster(2, no_last_wqe="n1")

    def quickest_release(node):
        owner, times = Rank(cluster, node), []
        for qpn in create_in_rtr(owner, 20):
            began = time.monotonic()
            owner.unreg_rcv_qp(qpn=qpn)
            times.append(time.monotonic() - began)
        return min(times)
    assert quickest_release("n0") < LONGEST_WAIT <= quickest_release("n1")


def test_without_the_event_qps_wait_side_by_side(start_cluster):
    count = 600
    cluster = start_cluster(2, no_last_wqe="n1")
    owner, _ = Rank(cluster, "n1"), Rank(cluster, "n1")
    create_in_rtr(owner, count)
    began = time.monotonic()
    owner.kill()
    cluster.wait_for_objects("n1", recv_qps=0)
    # On the user's 4 verbs threads, the waits would take this long at the least.
    assert time.monotonic() - began < count * LONGEST_WAIT / 4


def test_the_main_job_posts_a_flushed_receive_again(start_cluster):
    cluster = start_cluster(2, mtu={"n1": 1024})
    job = AllToAll(cluster, nodes=1, domain="job")
    visitor = Rank(cluster, "n1")
    destination = visitor.reach(["n0", 0])
    clients = json.loads(cluster.run("n0", "xrcctl", "client", "show", "--json").stdout)["clients"]
    # Otherwise the fault could strike one of the job's own messages.
    with stopped(*(client["pid"] for client in clients)):
        cluster.fault("lose-tail", "n0")
        assert visitor.request(destination, length=2000)["verdict"] == "unknown"
    visitor.event("connection repaired", polling=True)
    cluster.wait_until(lambda: receives(cluster, "n0")["held"] == 0, "the flush")
    assert receives(cluster, "n0")["lost"] == 0
    job.finish()


@pytest.mark.parametrize("case", ["created", "adopted", "restarted meanwhile"])
def test_the_quarantine_lasts_until_the_qp_has_stopped(start_cluster, case):
    cluster = start_cluster(2, config="[timers]\npoll_ms = 50\nrotation_ms = 600000")
    sender, keeper = Rank(cluster, "n0"), Rank(cluster, "n1", timeout_ms=SHORT_TIMEOUT_MS)
    victim = Rank(cluster, "n1", 1)
    qpn = keeper.create_rcv_qp()
    v.connect_by_hand(sender, keeper, qpn)
    if case == "adopted":
        cluster.fault("kill-daemon", "n1")
    victim.destroy_queue()

    cluster.fault("refuse-modify", "n1")
    refused = keeper.refusal("unreg_rcv_qp", qpn=qpn)
    assert refused.errno == errno.ETIMEDOUT and "has not stopped it yet" in refused.message
    if case == "restarted meanwhile":
        cluster.fault("kill-daemon", "n1")
    heir = Rank(cluster, "n1", 2)
    assert heir.srqn != victim.srqn
    assert v.send_by_hand(sender, heir.srqn) == 0
    assert heir.texts(1) == ["hello"]

    cluster.fault("accept-modify", "n1")

    def number_is_free():
        reused = victim.create_queue(receives=0)["srqn"] == victim.srqn
        victim.destroy_queue()
        return reused
    cluster.wait_until(number_is_free, "the end of the quarantine")
    assert v.send_by_hand(sender, heir.srqn) == v.WC_RETRY_EXC_ERR
