"""A device goes away, as when its driver is unloaded, and comes back."""

import errno
import json
import os
import pathlib
import time

import pytest

from by_hand import WC_FLUSH_ERR
from harness import Rank, Refused, stopped
from scenario import finish_traffic, start_traffic, verdicts

EVENT_DEVICE_FATAL = 8


def listed(cluster, node, what):
    return json.loads(cluster.run(node, "xrcctl", what, "show", "--json").stdout)[what + "s"]


def wait_until_forgotten(cluster, node):
    cluster.wait_until(lambda: not cluster.status(node)["stored"], "an empty descriptor store")
    assert listed(cluster, node, "qp") == listed(cluster, node, "domain") == []


def reload_driver(cluster, node):
    cluster.fault("remove-device", node)
    cluster.fault("add-device", node)


def join(rank, number, **options):
    rank.open(name="job", timeout_ms=60_000, **options)
    rank.srqn = rank.create_queue()["srqn"]
    rank.address = rank.publish(rank=number)
    return rank


def assert_serves(cluster, sender):
    """A new rank on n1 can be reached by `sender`."""
    successor = Rank(cluster, "n1", 7)
    sender.send(sender.reach(successor), "after")
    assert successor.texts(1) == ["after"]


def assert_idle(*pids):
    """A thread that spins would use all of the time that is measured."""
    def seconds_used(pid):
        fields = pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    before = [seconds_used(pid) for pid in pids]
    time.sleep(1)
    assert all(seconds_used(pid) - used < 0.15 for pid, used in zip(pids, before))


@pytest.mark.asan
@pytest.mark.parametrize("adopted", [False, True], ids=["created", "adopted"])
def test_the_domain_is_lost_and_the_rail_serves_again_without_a_restart(cluster, adopted):
    sender, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    old = sender.reach(target)
    sender.send(old, "before")
    target.send(target.reach(sender), "back")
    if adopted:
        cluster.fault("kill-daemon", "n1")
    daemon = cluster.daemon_pid("n1")

    cluster.fault("remove-device", "n1")
    lost = target.event("domain lost")
    assert lost["error"] == errno.ESTALE and "softhca0 has failed or was removed" in lost["message"]
    target.event("device error", verbs_event=EVENT_DEVICE_FATAL)
    wait_until_forgotten(cluster, "n1")
    sender.event("destination gone", destination=old)
    sender.event("connection lost", polling=True, node="n1")
    cluster.wait_for_objects("n0", recv_qps=0)
    assert_idle(daemon, target.pid)
    assert Rank(cluster, "n1", domain=None).refusal("open", name="job").errno == errno.ENODEV

    cluster.fault("add-device", "n1")
    cluster.run("n1", "xrcctl", "node", "check")
    cluster.run("n1", "xrcctl", "peer", "ping", "n0")
    heir = Rank(cluster, "n1", 1)
    assert heir.srqn == target.srqn
    assert sender.refusal("post", destination=old, requests=[{}]).errno == errno.EPIPE
    sender.send(sender.reach(heir), "after")
    assert heir.texts(1) == ["after"]
    assert cluster.daemon_pid("n1") == daemon


@pytest.mark.parametrize("rails", [1, 2], ids=["chosen by the daemon", "named by the rail"])
def test_the_check_names_the_device_though_no_domain_was_open(start_cluster, rails):
    cluster = start_cluster(1, rails=rails)
    cluster.fault("remove-device", "n0")
    check = cluster.run("n0", "xrcctl", "node", "check", check=False)
    assert check.returncode == 1 and "softhca0" in check.stderr
    cluster.fault("add-device", "n0")
    cluster.run("n0", "xrcctl", "node", "check")
    rank = Rank(cluster, "n0", 0)
    rank.send(rank.reach(rank), "hello")


def test_the_rails_metric_falls_at_once(node):
    Rank(node, "n0", 0)
    node.fault("remove-device", "n0")
    node.wait_until(lambda: node.metrics("n0")['xrcm_rail_up{rail="default"}'] == 0,
                    "the rail to be down before the next routine look", timeout=15)


@pytest.mark.parametrize("daemon_down", [False, True], ids=["running", "down"])
def test_another_rail_is_unaffected(start_cluster, daemon_down):
    cluster = start_cluster(2, rails=2)
    sender, receiver = start_traffic(cluster)
    victim = join(Rank(cluster, "n1", domain=None), 1, rail="rail1")
    victim.create_rcv_qp()
    if daemon_down:
        cluster.fault("stop-daemon", "n1", kill=True)
    cluster.fault("remove-device", "n1", rail=1)
    if daemon_down:
        cluster.fault("start-daemon", "n1")

    victim.event("domain lost")
    cluster.wait_until(lambda: len(listed(cluster, "n1", "domain")) == 1, "one domain to be left")
    assert "cannot adopt yet" not in cluster.log("n1")
    receiver.create_rcv_qp()
    sender.wait_for_traffic("delivered")
    finish_traffic(sender, receiver)
    assert sender.traffic()["unknown"] == 0


@pytest.mark.parametrize("when", ["stopped", "down", "starting"])
def test_a_daemon_that_never_saw_the_device_missing_still_gives_the_domain_up(cluster, when):
    sender, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    sender.send(sender.reach(target), "before")
    if when == "stopped":
        with stopped(cluster.daemon_pid("n1")):
            reload_driver(cluster, "n1")
    elif when == "down":
        cluster.fault("stop-daemon", "n1", kill=True)
        reload_driver(cluster, "n1")
        cluster.fault("start-daemon", "n1")
    else:
        cluster.fault("stop-daemon", "n1", kill=True)
        cluster.fault("remove-device", "n1")
        start = cluster.spawn("n1", "xrcm-sim", "fault", "start-daemon", "n1")
        cluster.wait_until(lambda: "cannot adopt yet" in cluster.log("n1"), "the first failure")
        cluster.fault("add-device", "n1")
        start.wait(check=True)

    wait_until_forgotten(cluster, "n1")
    assert cluster.objects("n1")["domains"] == 0
    sender.event("destination gone")
    assert_serves(cluster, sender)


def test_a_removal_in_the_middle_of_creates_fails_them_all(start_cluster):
    cluster = start_cluster(2, create_us=300_000)
    sender, ranks = Rank(cluster, "n0", 0), [Rank(cluster, "n1") for _ in range(8)]
    for rank in ranks:
        rank.begin("create_rcv_qp")
    cluster.wait_until(lambda: cluster.objects("n1")["recv_qps"] > 0, "the first create")
    reload_driver(cluster, "n1")
    for rank in ranks:
        try:
            rank.finish()
        except Refused as refused:
            assert refused.errno in (errno.ESTALE, errno.EIO)
        rank.event("domain lost")
    wait_until_forgotten(cluster, "n1")
    assert cluster.objects("n1")["recv_qps"] == 0
    assert_serves(cluster, sender)


def test_a_removal_in_the_middle_of_a_rotation_leaves_nothing(start_cluster):
    cluster = start_cluster(2, config="[timers]\nrotation_ms = 1")
    sender, owner = Rank(cluster, "n0", 0), Rank(cluster, "n1")
    qpns = [owner.create_rcv_qp() for _ in range(3)]
    cluster.fault("kill-daemon", "n1")
    # The rotation stays in the close of the old context, and the second waits behind it.
    cluster.fault("slow-destroy", "n1", ms=2000)
    owner.unreg_rcv_qp(qpn=qpns[0])
    cluster.wait_for_objects("n1", recv_qps=2)
    owner.unreg_rcv_qp(qpn=qpns[1])
    reload_driver(cluster, "n1")
    cluster.fault("slow-destroy", "n1", ms=0)
    wait_until_forgotten(cluster, "n1")
    assert cluster.objects("n1")["domains"] == 0
    assert_serves(cluster, sender)


def hold_requests_in_flight(cluster, sender):
    """Posts one request that has completed, and two that wait for a receive. Gives their ids."""
    target = Rank(cluster, "n0")
    target.create_queue(receives=1)
    sender.reach(target.publish(rank=0))
    before = cluster.status("n0")["delivered_bytes"]
    ids = sender.post(requests=[{"text": "taken"}])
    cluster.wait_until(lambda: cluster.status("n0")["delivered_bytes"] > before, "the first")
    return ids + sender.post(requests=[{"text": "unsignalled", "flags": 0}, {"text": "last"}])


@pytest.mark.asan
@pytest.mark.parametrize("case", ["daemon running", "daemon down", "caller's context"])
def test_a_client_gets_every_verdict_closes_everything_and_opens_again(cluster, case):
    rank = Rank(cluster, "n1", domain=None)
    if case == "caller's context":
        rank.open_other_context()
    join(rank, 1, borrow_context=case == "caller's context")
    ids = hold_requests_in_flight(cluster, rank)
    if case == "daemon down":
        cluster.fault("stop-daemon", "n1", kill=True)

    cluster.fault("remove-device", "n1")
    rank.event("domain lost")
    completions = rank.poll(count=3)
    assert [done["id"] for done in completions] == ids
    assert verdicts(completions) == ["delivered", "unknown", "unknown"]
    assert completions[2]["status"] == WC_FLUSH_ERR
    for command, arguments in [("poll", {}), ("post", {"requests": [{}]}), ("create_queue", {}),
                               ("create_endpoint", {}), ("create_rcv_qp", {})]:
        refused = rank.refusal(command, **arguments)
        assert refused.errno == errno.ESTALE and "softhca0" in refused.message, command
    rank.destroy_queue()
    rank.destroy_endpoint()
    rank.close()

    cluster.fault("add-device", "n1")
    if case == "daemon down":
        cluster.fault("start-daemon", "n1")
    join(rank, 1)
    rank.send(rank.reach(rank), "again")
    assert rank.texts(1) == ["again"]


def test_reloads_leak_no_descriptor_or_thread(node):
    rank = Rank(node, "n0", domain=None)
    pids = [rank.pid, node.daemon_pid("n0")]

    def live_through_a_reload():
        join(rank, 0)
        rank.send(rank.reach(rank), "hello")
        reload_driver(node, "n0")
        rank.event("domain lost")
        rank.destroy_endpoint()
        rank.destroy_queue()
        rank.close()
        # The daemon opens a context of its own when it looks at the device, so make it look now.
        node.run("n0", "xrcctl", "node", "check")

    def held():
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids] + [
            sum(task.read_text().startswith("xrcm")
                for task in pathlib.Path(f"/proc/{rank.pid}/task").glob("*/comm"))]

    live_through_a_reload()
    at_first = held()
    for _ in range(5):
        live_through_a_reload()
    node.wait_until(lambda: all(now <= then for now, then in zip(held(), at_first)),
                    lambda: f"{held()} to fall to {at_first}")
