"""Adapters that hold fewer QPs than a job uses."""

import contextlib
import errno
import json
import time

import pytest

from harness import Rank, stopped
from harness.caller import Caller, connection
from harness.rank import CONNECT, NOWAIT
from scenario import assert_flawless


def evictions(cluster, *nodes):
    return sum(cluster.metrics(node)["xrcm_evictions_total"] for node in nodes)


def nodes_served(cluster):
    return {node for node, counts in cluster.objects().items() if counts["recv_qps"]}


@pytest.mark.asan
def test_the_least_recently_used_connection_makes_room(start_cluster):
    cluster = start_cluster(5, qp_limit={"n0": 3})
    sender = Rank(cluster, "n0", 0)
    targets = {node: Rank(cluster, node, 1) for node in ("n1", "n2", "n3", "n4")}
    to = {}
    for node in ("n1", "n2", "n3"):
        to[node] = sender.reach(targets[node])
        sender.send(to[node], "first")
        sender.send(to["n1"], "the oldest connection stays in use")
    assert evictions(cluster, "n0") == cluster.metrics("n0")["xrcm_qp_waits_total"] == 0
    # The time that an ask takes to reach its endpoint counts as idle, so n2 needs a clear lead.
    time.sleep(2)
    sender.send(to["n1"], "and is the last to be used")

    sender.send(sender.reach(targets["n4"]), "first")
    cluster.wait_until(lambda: nodes_served(cluster) == {"n1", "n3", "n4"}, cluster.objects)
    sender.send(to["n1"], "again")
    sender.send(to["n2"], "second")
    assert targets["n2"].texts(2) == ["first", "second"]
    cluster.wait_until(lambda: nodes_served(cluster) == {"n1", "n2", "n4"}, cluster.objects)
    assert evictions(cluster, "n0") == 2
    assert cluster.metrics("n0")["xrcm_repairs_total"] == 0
    assert sender.events() == []


@pytest.mark.asan
@pytest.mark.tsan
def test_senders_take_turns_at_a_receiver_through_a_kill_of_each_daemon(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 2}, in_flight=1)
    receiver = Rank(cluster, "n1", 9)
    receiver.start_receiving()
    senders = [Rank(cluster, "n0", rank) for rank in range(4)]
    for sender in senders:
        sender.start_sending(addresses=[receiver.address], pause_us=200)
    for node in ("n0", "n1", None):
        for sender in senders:
            sender.wait_for_traffic("delivered")
        if node:
            cluster.fault("kill-daemon", node)

    for sender in senders:
        sender.stop_sending()
    receiver.stop_receiving()
    assert_flawless(receiver)
    assert receiver.traffic()["received"] == sum(each.traffic()["delivered"] for each in senders)
    assert evictions(cluster, "n0") > 0


@pytest.mark.parametrize("nodes, qps", [(2, 2), (3, 2)])
def test_nodes_whose_qps_all_wait_for_each_other_get_through(start_cluster, nodes, qps):
    cluster = start_cluster(nodes, qp_limit=qps)
    job = cluster.run_job("xrcm-bench", "alltoall", "--rounds", 3, "--json", ranks_per_node=3)
    totals = json.loads(job.stdout)
    assert totals["sent"] == totals["received"] > 0
    cluster.wait_until_empty()


def test_a_stopped_sender_keeps_its_connection_and_another_makes_room(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 2})
    receiver = Rank(cluster, "n1", 9)
    asleep, awake, late = (Rank(cluster, "n0", rank) for rank in range(3))
    old = asleep.reach(receiver)
    qpn = asleep.query_qp(destination=old)["dest_qp_num"]
    awake.start_sending(addresses=[receiver.address], count=1)
    assert len(receiver.receive(count=1)) == 1
    awake.stop_sending()
    awake.reach(receiver)
    with stopped(asleep.pid):
        late.begin("resolve", addresses=[receiver.address])
        cluster.wait_until(lambda: awake.poll() == [] and evictions(cluster, "n0") == 1,
                           "an eviction")
        late.send(late.finish()[0], "at last")
        assert qpn in [qp["qpn"] for qp in json.loads(
            cluster.run("n1", "xrcctl", "qp", "show", "--json").stdout)["qps"]]
    asleep.send(old, "awake")
    assert receiver.texts(2) == ["at last", "awake"]


@pytest.mark.parametrize("restart", [False, True], ids=["own", "adopted"])
def test_the_one_sender_that_polls_is_found_behind_many_that_do_not(start_cluster, restart):
    silent = 30
    cluster = start_cluster(2, qp_limit={"n1": silent + 1})
    receiver = Rank(cluster, "n1", 9)
    asleep, awake, late = (Rank(cluster, "n0", rank) for rank in range(3))
    for _ in range(silent):
        asleep.create_endpoint()
        asleep.reach(receiver)
    awake.reach(receiver)
    if restart:
        cluster.fault("kill-daemon", "n1")
    late.begin("resolve", addresses=[receiver.address])
    cluster.wait_until(lambda: awake.poll() == [] and cluster.metrics("n0")["xrcm_evictions_total"],
                       "an eviction")
    late.send(late.finish()[0], "at last")
    assert receiver.texts(1) == ["at last"]
    assert cluster.objects("n0")["send_qps"] == silent + 1


def test_a_sender_that_polls_late_does_not_close_all_that_it_was_asked_to(start_cluster):
    cluster = start_cluster(5, qp_limit={"n0": 4})
    slow, late = Rank(cluster, "n0", 0), Rank(cluster, "n0", 1)
    targets = [Rank(cluster, node, 1) for node in ("n1", "n2", "n3", "n4")]
    destinations = [slow.reach(target) for target in targets]
    late.begin("resolve", addresses=[targets[0].address])
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_qp_waits_total"], "a refusal")
    time.sleep(1)  # The daemon has asked for all four by then.
    slow.poll()
    # It closes one, and perhaps one more that the daemon asks for during the poll.
    assert [slow.describe(destination=to)["state"] for to in destinations].count("ready") in (2, 3)
    cluster.wait_until(lambda: slow.poll() == [] and evictions(cluster, "n0"), "an eviction")
    late.send(late.finish()[0], "at last")
    assert targets[0].texts(1) == ["at last"]


def test_a_sender_that_keeps_polling_late_closes_more_each_time(start_cluster):
    cluster = start_cluster(5, qp_limit={"n0": 4})
    slow, *waiters = (Rank(cluster, "n0", rank) for rank in range(5))
    targets = [Rank(cluster, node, 1) for node in ("n1", "n2", "n3", "n4")]
    destinations = [slow.reach(target) for target in targets]
    for waiter in waiters:
        waiter.begin("resolve", addresses=[targets[0].address])
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_qp_waits_total"] >= 4, "refusals")
    for _ in range(2):
        cluster.metrics("n0")  # So that the daemon has run, and asked, before the pause.
        time.sleep(1)
        slow.poll()
    assert [slow.describe(destination=to)["state"] for to in destinations].count("ready") <= 1


def test_a_client_that_knows_nothing_of_eviction_is_left_alone(start_cluster, stubs):
    cluster = start_cluster(2, qp_limit={"n1": 1})
    receiver, late = Rank(cluster, "n1", 0), Rank(cluster, "n0", 1)
    with contextlib.closing(Caller(cluster.socket("n0"))) as caller:
        client = caller.attach("job")
        client.call("Connect", connections=[connection("n1")])
        refused = late.refusal("resolve", addresses=[receiver.address])
        assert refused.errno == errno.ENOMEM
        assert "could be closed to make room" in refused.message
        cluster.wait_for_objects(send_qps=0, recv_qps=1)
        client.call("Detach")


def test_a_node_whose_qps_are_all_another_domains_says_so(start_cluster):
    cluster = start_cluster(2, qp_limit={"n0": 1})
    hog = Rank(cluster, "n0", domain="hog")
    qpn = hog.create_rcv_qp()
    sender, receiver = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    refused = sender.refusal("resolve", addresses=[receiver.address])
    assert refused.errno == errno.ENOMEM
    assert "softhca0/1 is out of QPs" in refused.message
    hog.unreg_rcv_qp(qpn=qpn)
    sender.send(sender.reach(receiver), "now there is room")


def test_a_daemon_that_was_stalled_tries_the_device_again_before_it_gives_up(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 1})
    receiver, hogs_peer = Rank(cluster, "n1", 1), Rank(cluster, "n0", 1, domain="hog")

    def waits():
        return cluster.metrics("n1")["xrcm_qp_waits_total"]

    def stall_while_a_qp_waits():
        """The daemon gives up after 0.25 s, so this gives nothing if it stops it too late."""
        cluster.wait_for_objects("n1", send_qps=0, recv_qps=0)
        hog, sender = Rank(cluster, "n1", domain="hog"), Rank(cluster, "n0")
        hog.reach(hogs_peer)
        before, daemon, began = waits(), cluster.daemon_pid("n1"), time.monotonic()
        to = sender.reach(receiver, flags=NOWAIT | CONNECT)
        cluster.wait_until(lambda: sender.poll() == [] and waits() > before, "a refusal")
        with stopped(daemon):
            in_time = time.monotonic() - began < 0.15
            if not in_time:
                sender.kill()
            hog.kill()
            if in_time:
                time.sleep(0.5)  # Twice the time after which the daemon gives up.
        return (sender, to) if in_time else None

    sender, to = cluster.wait_until(stall_while_a_qp_waits, "a stall in time")
    cluster.wait_until(lambda: sender.poll() == []
                       and sender.describe(destination=to)["state"] != "connecting", "the connect")
    assert sender.describe(destination=to)["state"] == "ready"


def test_a_flooded_node_gets_a_qp_to_answer_with(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 2})
    receiver, answerer = Rank(cluster, "n1", 9), Rank(cluster, "n1", 8)
    receiver.start_receiving()
    senders = [Rank(cluster, "n0", rank) for rank in range(5)]
    for sender in senders:
        sender.start_sending(addresses=[receiver.address], pause_us=200)
        sender.wait_for_traffic("delivered", 1)
    answerer.send(answerer.reach(senders[0], timeout_ms=30_000), "an answer")
    assert senders[0].texts(1) == ["an answer"]


def test_a_blocking_connect_drains_the_connection_that_it_evicts(start_cluster):
    cluster = start_cluster(3, qp_limit={"n0": 1})
    sender, first, second = (Rank(cluster, f"n{rank}", rank) for rank in range(3))
    ids = sender.post(destination=sender.reach(first), requests=[{"text": "not yet polled"}])
    sender.reach(second)
    assert [(done["id"], done["verdict"]) for done in sender.poll(count=1)] == [
        (ids[0], "delivered")]
    assert first.texts(1) == ["not yet polled"]


def test_unpolled_successes_hold_back_no_connect_after_an_eviction(start_cluster):
    cluster = start_cluster(4, qp_limit={"n0": 2})
    sender, evicted, kept, third = (Rank(cluster, f"n{rank}", rank) for rank in range(4))
    ids = [sender.post(destination=sender.reach(target), requests=[{"text": "not yet polled"}])[0]
           for target in (evicted, kept)]
    sender.reach(third)
    for target in (Rank(cluster, "n2", 4), evicted):
        ids += sender.post(destination=sender.reach(target), requests=[{"text": "nor this"}])
    assert [(done["id"], done["verdict"]) for done in sender.poll(count=4)] == [
        (each, "delivered") for each in ids]


def test_a_qp_waits_for_the_rotation_that_will_make_room(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 1})
    earlier = Rank(cluster, "n1", domain="earlier")
    qpn = earlier.create_rcv_qp()
    sender, receiver = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    cluster.fault("kill-daemon", "n1")
    to = sender.resolve(addresses=[receiver.address], flags=0)[0]
    earlier.unreg_rcv_qp(qpn=qpn)
    sender.connect(destination=to)
    sender.send(to, "there is room")
    assert receiver.texts(1) == ["there is room"]
