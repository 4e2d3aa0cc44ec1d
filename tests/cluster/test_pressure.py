"""A full device, endless churn, a storm of connects, late replies and a failing rail."""

import errno
import json
import os
import pathlib
import re
import signal

import pytest

from harness import SHORT_TIMEOUT_MS, Rank, Refused, stopped
from harness.caller import Caller, connection
from harness.rank import CONNECT
from scenario import finish_traffic, start_traffic


def test_a_device_that_runs_out_of_qps_early_hurts_only_who_asks(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 8})
    sender, receiver = start_traffic(cluster)
    hog, late = Rank(cluster, "n1", 0, domain="hog"), Rank(cluster, "n0", 1, domain="hog")
    qpns = [hog.create_rcv_qp() for _ in range(7)]

    for refused in (hog.refusal("create_rcv_qp"), late.refusal("resolve", addresses=[hog.address])):
        assert refused.errno == errno.ENOMEM
        assert re.search(r"n1 holds 8 receive QPs, 7 of them in this domain", refused.message)
        assert re.search(r"states a limit of \d+", refused.message), refused.message
    cluster.wait_for_objects(send_qps=1, recv_qps=8)
    sender.wait_for_traffic("delivered")

    hog.unreg_rcv_qp(qpn=qpns.pop())
    late.send(late.reach(hog), "at last")
    assert hog.texts(1) == ["at last"]
    finish_traffic(sender, receiver)


def usage(pid):
    """The descriptors and private KiB of a process."""
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return len(os.listdir(f"/proc/{pid}/fd")), int(re.search(r"RssAnon:\s+(\d+)", status)[1])


def test_attach_and_exit_cycles_leave_nothing(cluster, full):
    target, anchor = Rank(cluster, "n1", 0), Rank(cluster, "n0", 1)
    anchor.reach(target)
    children = []

    def cycle(number):
        # Half join a domain that stays, and half make one of their own.
        joins = number % 4 < 2
        rank = Rank(cluster, "n0", domain="job" if joins else f"job{number}")
        rank.create_queue(receives=0)
        rank.publish()
        rank.create_rcv_qp()
        if joins:
            rank.reach(target)
        if number % 5 == 0:
            children.append(rank.fork(linger=True))
        rank.kill() if number % 2 else rank.exit()
        if len(children) > 20:
            os.kill(children.pop(0), signal.SIGKILL)
        # The anchor replaces its connection when it is asked to, which frees SRQ numbers.
        anchor.poll()

    def settled():
        cluster.wait_for_objects(domains=2, srqs=2, send_qps=1, recv_qps=1)
        return [usage(cluster.daemon_pid(node)) for node in cluster.nodes]

    cycles = 10_000 if full else 160
    for number in range(cycles // 4):
        cycle(number)
    before = settled()
    for number in range(cycles // 4, cycles):
        cycle(number)
    cluster.wait_until(
        lambda: all(now[0] <= was[0] and now[1] < was[1] + 2048
                    for now, was in zip(settled(), before)), lambda: f"{before}, not {settled()}")
    assert len(cluster.status("n0")["stored"]) == 2
    for child in children:
        os.kill(child, signal.SIGKILL)


@pytest.mark.asan
@pytest.mark.usefixtures("stubs")
def test_2000_connections_arrive_while_streams_break_and_requests_repeat(start_cluster):
    cluster = start_cluster(5, create_us=300, config="[timers]\nreconnect_ms = 50")
    Rank(cluster, "n0")
    clients = [Caller(cluster.socket(node)).attach("job") for node in cluster.nodes[1:]]
    request = {"connections": [connection("n0", endpoint) for endpoint in range(500)],
               "patience": {"timeout_ms": 100_000}}
    calls = [[] for _ in clients]
    for _ in range(4):
        for client, its_calls in zip(clients, calls):
            its_calls.append(client.begin("Connect", **request))
        made = cluster.objects("n0")["recv_qps"]
        cluster.wait_until(lambda: cluster.objects("n0")["recv_qps"] > min(made, 1999), "progress")
        cluster.fault("break-streams", "n0")

    qpns = set()
    for first, *repeats in calls:
        results = first()["results"]
        assert not [result for result in results if "error" in result]
        assert all(repeat()["results"] == results for repeat in repeats)
        qpns.update(result["receive_qpn"] for result in results)
    assert len(qpns) == cluster.objects("n0")["recv_qps"] == 2000
    for client in clients:
        client.detach()
    cluster.wait_for_objects(recv_qps=0)


@pytest.mark.usefixtures("stubs")
def test_attempts_that_were_given_up_do_not_keep_a_slow_adapter_busy(start_cluster):
    # These would take 400 s.
    cluster = start_cluster(2, create_us=100_000)
    Rank(cluster, "n1")
    client = Caller(cluster.socket("n0")).attach("job")
    attempts = [connection("n1", endpoint) for endpoint in range(4000)]
    client.call("Connect", connections=attempts, patience={"answer_within_ms": 1})
    cluster.wait_until(lambda: cluster.objects("n1")["recv_qps"] > 0, "the first QP")
    client.call("Disconnect", connections=[attempt["id"] for attempt in attempts])

    client.connect("n1", generation=2)
    cluster.wait_for_objects("n1", recv_qps=1)
    client.detach()


def connections(cluster, node):
    shown = cluster.run(node, "xrcctl", "connection", "show", "--json").stdout
    return json.loads(shown)["connections"]


def test_a_late_reply_is_dropped_while_both_sides_connect(cluster):
    left, right = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    to_right, to_left = left.reach(right, flags=0), right.reach(left, flags=0)

    def generations():
        return [int(each["generation"]) for each in connections(cluster, "n0")]

    with stopped(cluster.daemon_pid("n1")):
        left.begin("connect", destination=to_right, timeout_ms=SHORT_TIMEOUT_MS)
        [first] = cluster.wait_until(generations, "the request to leave")
        cluster.fault("partition", "n0")
    # The partition holds n1's reply back until n0 has given up and has begun its next attempt.
    cluster.wait_until(lambda: "RTR" in cluster.run("n1", "xrcctl", "qp", "show").stdout, "a reply")
    with pytest.raises(Refused, match="timed out"):
        left.finish()
    left.begin("resolve", addresses=[right.address], flags=CONNECT)
    cluster.wait_until(lambda: max(generations(), default=0) > first, "the retry")
    right.begin("connect", destination=to_left)
    cluster.wait_until(lambda: connections(cluster, "n1"), "the other side's request")
    cluster.fault("heal", "n0")
    left.finish()
    right.finish()

    left.send(to_right, "ping")
    right.send(to_left, "pong")
    assert (right.texts(1), left.texts(1)) == (["ping"], ["pong"])
    for node in cluster.nodes:
        cluster.wait_for_objects(node, send_qps=1, recv_qps=1)
    left.send(to_right, "still")
    assert not [event for event in left.events() if event["type"] == "connection lost"]


@pytest.mark.parametrize("end", ["disconnects", "domain"])
@pytest.mark.usefixtures("stubs")
def test_slow_destroys_on_one_rail_hold_up_nothing_else(start_cluster, full, end):
    cluster = start_cluster(2, rails=2)
    owner, sender = (Caller(cluster.socket(node)).attach("doomed", rail="rail1")
                     for node in ("n1", "n0"))
    count = 10_000 if full else 2000
    for first in range(0, count, 2000):
        sender.call("Connect", connections=[connection("n1", first + i) for i in range(2000)])
    assert cluster.objects("n1")["recv_qps"] == count
    watcher = Caller(cluster.socket("n1")).attach("watcher", rail="rail1")
    watcher.publish(rank=7, srqn=7)

    cluster.fault("slow-destroy", "n1", rail=1, ms=20)
    cluster.fault("port-down", "n1", rail=1)
    ended = (sender if end == "disconnects" else owner).begin("Detach")
    cluster.wait_until(lambda: cluster.objects("n1")["recv_qps"] < count, "the first destroy")

    # Had any of this queued behind the destroys, they would be over by its end.
    left, right = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    left.send(left.reach(right), "unhindered")
    for _ in range(50):
        assert watcher.resolve("n1", 7)["srqn"] == 7
    assert cluster.objects("n1")["recv_qps"] > 1

    cluster.fault("slow-destroy", "n1", rail=1, ms=0)
    ended()
    cluster.wait_for_objects("n1", recv_qps=1)
    for client in (watcher, owner if end == "disconnects" else sender):
        client.detach()
