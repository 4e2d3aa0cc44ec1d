"""libxrcm as a guest in someone else's process."""

import errno
import json
import os
import pathlib
import re
import signal
import subprocess
import sys

import by_hand as v
import pytest
from harness import Rank, stopped, wait_until
from harness.rank import LAZY
from scenario import assert_flawless, finish_traffic, start_traffic


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_it_exports_the_functions_of_its_header_and_nothing_else(tree):
    header = "".join((tree / "include/xrcm" / name).read_text()
                     for name in ("xrcm.h", "counters.h"))
    declared = set(re.findall(r"^\w[\w *]* (xrcm_\w+)\(", header, re.MULTILINE))
    exported = output("nm", "-D", "--defined-only", "-j", tree / "lib/libxrcm.so").split()
    assert len(declared) > 40
    versions = {"XRCM_0", "XRCM_0.2"}
    functions = dict(symbol.split("@@") for symbol in set(exported) - versions)
    assert set(functions) == declared
    assert set(functions.values()) == versions


def test_it_works_beside_another_grpc_and_protobuf(node, stubs, tree):
    script = pathlib.Path(__file__).with_name("two_grpcs.py")
    done = node.run("n0", sys.executable, script, tree / "lib/libxrcm.so",
                    env={"PYTHONPATH": stubs.path})
    assert done.stdout == "both work\n"


@pytest.mark.asan
def test_the_cpp_example(cluster):
    job = cluster.run_job("example_ring", ranks_per_node=2)
    assert sorted(job.stdout.splitlines()) == [
        f"rank {rank} got hello from rank {(rank - 1) % 4}" for rank in range(4)]
    assert job.stderr == ""


@pytest.mark.asan
def test_the_c_example(cluster):
    writer = cluster.spawn("n0", "example_put", "n1", "hello")
    target = cluster.run("n1", "example_put")
    writer.wait(check=True)
    assert (target.stdout, target.stderr, writer.stderr) == ("n1 got hello\n", "", "")


def test_post_and_poll_make_no_system_call_or_allocation_and_take_no_lock(node):
    lines = node.run("n0", "data_path_probe").stdout.splitlines()
    _, traffic, control = map(json.loads, lines)
    costs = ("system_calls", "allocations", "locks")
    assert traffic["delivered"] > 2000 and traffic["full"] == 40
    assert [traffic[cost] for cost in costs] == [0, 0, 0]
    assert all(control[cost] > 0 for cost in costs), control


def test_traffic_goes_on_while_both_daemons_are_stopped(cluster):
    sender, receiver = start_traffic(cluster)
    with stopped(cluster.daemon_pid("n0"), cluster.daemon_pid("n1")):
        sender.wait_for_traffic("delivered", 1000)
    finish_traffic(sender, receiver)


def thread_status(pid, field):
    """A field of /proc's status, for each thread."""
    return {int(task.name): re.search(rf"^{field}:\s*(\w+)", (task / "status").read_text(), re.M)[1]
            for task in pathlib.Path(f"/proc/{pid}/task").iterdir()}


def test_it_takes_no_signal_and_prints_nothing(cluster):
    rank, target = Rank(cluster, "n0", domain=None), Rank(cluster, "n1", 1)
    rank.refusal("close")

    def handlers():
        # The C library takes signals 32 and 33 with a process's first thread.
        return [int(thread_status(rank.pid, field)[rank.pid], 16) & ~(3 << 31)
                for field in ("SigCgt", "SigIgn", "SigBlk")]

    before = handlers()
    rank.open(name="job")
    rank.reach(target)
    cluster.fault("kill-daemon", "n0")
    rank.create_rcv_qp()
    assert handlers() == before
    masks = [int(mask, 16) for thread, mask in thread_status(rank.pid, "SigBlk").items()
             if thread != rank.pid]
    assert masks and all(mask >> (signal.SIGTERM - 1) & 1 for mask in masks)
    rank.exit()
    assert rank.process.stderr == ""


@pytest.mark.asan
def test_handles_are_inert_in_a_forked_child(cluster):
    # In the child, whatever only the parent's other threads point to looks like a leak.
    rank, target = Rank(cluster, "n0", 0, find_leaks=False), Rank(cluster, "n1", 1)
    there, back = rank.reach(target), target.reach(rank)
    assert rank.fork() == errno.ECHILD
    rank.send(there, "ping")
    target.send(back, "pong")
    assert (target.texts(1), rank.texts(1)) == (["ping"], ["pong"])
    rank.unreg_rcv_qp(qpn=rank.create_rcv_qp())


def test_a_forked_child_keeps_nothing_of_its_dead_parent(cluster):
    parent, watcher = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    parent.reach(watcher)
    watcher.reach(parent, flags=0)
    child = parent.fork(linger=True)
    try:
        parent.kill()
        assert watcher.event("destination gone")["rank"] == 0
        cluster.wait_until_empty("n0")
        cluster.wait_for_objects("n1", recv_qps=0)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.asan
def test_a_process_can_exit_in_the_middle_of_its_traffic(cluster):
    sender, receiver = start_traffic(cluster)
    sender.exit()
    assert sender.process.stderr == ""
    cluster.wait_until_empty("n0")
    cluster.wait_for_objects("n1", recv_qps=0, srqs=1)
    assert_flawless(receiver)


@pytest.mark.asan
def test_many_threads_have_an_endpoint_each(cluster):
    sender, receivers = Rank(cluster, "n0"), [Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)]
    for receiver in receivers:
        receiver.start_receiving()
    for _ in range(16):
        sender.start_sending(addresses=[receiver.address for receiver in receivers], count=100)
    wait_until(lambda: sender.traffic()["senders done"] == 16, sender.traffic)
    for receiver in receivers:
        finish_traffic(sender, receiver)
        assert receiver.traffic()["received"] == 1600
    cluster.wait_for_objects(send_qps=0, recv_qps=0)


def test_a_stopped_client_keeps_what_it_has_and_holds_nobody_up(cluster):
    sleeper, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    destination, qpn = sleeper.reach(target), sleeper.create_rcv_qp()
    with stopped(sleeper.pid):
        cluster.fault("kill-daemon", "n0")
        neighbour = Rank(cluster, "n0", 2)
        neighbour.send(neighbour.reach(target), "first")
        assert cluster.totals()["recv_qps"] == 3
    sleeper.send(destination, "second")
    assert target.texts(2) == ["first", "second"]
    sleeper.unreg_rcv_qp(qpn=qpn)


@pytest.mark.asan
def test_unread_events_are_bounded_and_their_loss_is_reported(node):
    deaf, owner = Rank(node, "n0"), Rank(node, "n0")
    addresses = []
    for index in range(70):
        owner.create_queue(depth=1, receives=0)
        addresses.append(owner.publish(rank=0, index=index))
    for _ in range(70):
        deaf.create_endpoint(cq_entries=4)
        last = deaf.resolve(addresses=addresses, flags=0)
    owner.kill()
    for destination in last:
        assert deaf.describe(destination=destination, until="failed")["error"] == errno.EPIPE
    assert [event["type"] for event in deaf.events()] == ["destination gone"] * 4096 + ["overflow"]


@pytest.mark.asan
def test_a_queue_reports_that_it_is_low(node):
    rank = Rank(node, "n0")
    srqn = rank.create_queue(receives=4)["srqn"]
    destination = rank.reach(rank.publish(rank=0))
    rank.arm_queue(limit=3)
    rank.send(destination, "three are left")
    assert rank.events() == []
    rank.send(destination, "two are left")
    assert rank.event("queue low")["srqn"] == srqn


def test_eight_ranks_share_the_device_with_another_library(node):
    """Half of them lend the other library's context to libxrcm."""
    ranks = [Rank(node, "n0", domain=None) for _ in range(8)]
    for number, rank in enumerate(ranks):
        rank.open_other_context()
        rank.open(name="job", borrow_context=number % 2 == 0)
        rank.create_queue(receives=8)
        rank.arm_queue(limit=4)
        rank.publish(rank=number)
    for number, rank in enumerate(ranks):
        for destination in rank.resolve(addresses=[["n0", to] for to in range(8)], flags=LAZY):
            rank.send(destination, str(number))
    assert node.objects("n0")["recv_qps"] == 8

    node.fault("port-down", "n0")
    for number, rank in enumerate(ranks):
        assert rank.texts() == list("01234567")
        assert rank.event("port changed")["error"] == errno.ENETDOWN
        if number % 2 == 0:
            assert rank.other_context_event(wait_ms=60_000) == v.EVENT_SRQ_LIMIT_REACHED
        else:
            rank.event("queue low")
        assert rank.other_context_event(wait_ms=60_000) == v.EVENT_PORT_ERR
