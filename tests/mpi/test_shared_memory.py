"""Ranks of one node talk through shared memory, and the device carries nothing for them."""

import os
import pathlib
import re
import socket
import subprocess
import sys
import time

import pytest
from harness import stopped
from test_channel import wake_ups
from test_provider import EAGER, RENDEZVOUS, Peer, receive, tally, transfer

SIZES = [0, 8, 400, EAGER, RENDEZVOUS]
INFO = {"FI_LOG_LEVEL": "info"}
TWO_COPIES = "its messages take two copies"


@pytest.fixture
def node(start_cluster):
    return start_cluster(1)


class Launcher:
    """Stands in for a cluster, so that a Peer starts under a wrapper or as another user."""

    def __init__(self, cluster, *wrapper, **how):
        self.spawn = lambda name, program, **more: cluster.spawn(name, *wrapper, program,
                                                                 **how, **more)


def assert_device_is_unused(cluster):
    assert [status["delivered_bytes"] for status in cluster.status().values()] == \
        [0] * len(cluster.nodes)
    totals = cluster.totals()
    assert totals["send_qps"] == totals["recv_qps"] == 0


def exchange(first, second):
    for size in SIZES:
        transfer(first, [second], size, 3)
        transfer(second, [first], size, 3)


def segments(peer):
    """The inodes of the shared memory that it maps."""
    maps = pathlib.Path(f"/proc/{peer.process.pid}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:xrcm-shm", maps))


def socket_name(peer):
    """The abstract name on which it listens."""
    process = pathlib.Path(f"/proc/{peer.process.pid}")
    own = {os.readlink(fd) for fd in (process / "fd").iterdir()}
    found = re.findall(r"(\d+) @(xrcm-shm/\S+)", (process / "net/unix").read_text())
    name, = {name for inode, name in found if f"socket:[{inode}]" in own}
    return name


@pytest.mark.asan
def test_nothing_between_two_ranks_passes_through_the_device(node):
    first, second = Peer(node, "n0", **INFO), Peer(node, "n0", **INFO)
    exchange(first, second)
    transfer(first, [second], 16 << 20)
    for size in SIZES:
        first.post("send", [first], size)
        first.post("recv", [first], size)
        assert first.wait(first) == tally(2)
    assert_device_is_unused(node)
    assert len(segments(first)) == 2 and segments(first) == segments(second)


def test_nor_between_two_endpoints_of_one_process(node):
    run = node.run("n0", "provider_test", "--gtest_filter=Messages.GoByEveryFormOfSend")
    assert "PASSED  ] 1 test" in run.stdout
    assert_device_is_unused(node)


def test_an_mpi_job_on_one_node_needs_no_qp(node):
    run = node.run_job("/usr/bin/python3", "-m", "mpi4py.bench", "ringtest", "-n", 100_000, "-l", 5,
                       mpi=True, ranks_per_node=3, find_leaks=False)
    assert "time for 5 loops" in run.stdout
    assert_device_is_unused(node)


def test_two_nodes_share_no_memory(cluster):
    first, second = Peer(cluster, "n0"), Peer(cluster, "n1")
    exchange(first, second)
    assert segments(first).isdisjoint(segments(second))
    assert cluster.status("n1")["delivered_bytes"] > 3 * RENDEZVOUS


def test_two_domains_share_no_memory(node):
    first, second = Peer(node, "n0"), Peer(node, "n0", XRCM_DOMAIN="other")
    first.post("send", [second])
    assert first.wait(second) == tally(failed=1)
    assert segments(first).isdisjoint(segments(second))


def test_a_rank_with_shared_memory_turned_off_is_reached_through_the_adapter(node):
    first, second = Peer(node, "n0"), Peer(node, "n0", FI_XRCM_SHM=0)
    exchange(first, second)
    assert not segments(second)
    assert node.objects("n0")["send_qps"] == 2


@pytest.mark.root
def test_so_is_a_rank_in_another_network_namespace(node):
    first, second = Peer(node, "n0"), Peer(Launcher(node, "unshare", "--net"), "n0")
    exchange(first, second)
    assert segments(first).isdisjoint(segments(second))
    assert node.objects("n0")["send_qps"] == 2


@pytest.mark.root
def test_large_messages_are_copied_where_the_sender_cannot_be_read(node):
    """The rank in the inner pid namespace cannot name the outer one. The outer one can read it."""
    outer = Peer(node, "n0", **INFO)
    inner = Peer(Launcher(node, "unshare", "--pid", "--fork", "--kill-child"), "n0", **INFO)
    exchange(outer, inner)
    transfer(outer, [inner], 4 << 20)
    assert_device_is_unused(node)
    assert inner.process.stderr.count(TWO_COPIES) == 1
    assert TWO_COPIES not in outer.process.stderr


@pytest.mark.root
def test_another_user_can_neither_join_nor_be_joined(node):
    alice, bob = (Peer(Launcher(node, uid=uid), "n0") for uid in (1001, 1002))
    bob.post("send", [alice])
    assert bob.wait(alice) == tally(failed=1)
    assert segments(alice).isdisjoint(segments(bob))

    # Bob's provider hung up by itself. A program that does not is hung up on.
    program = ("import socket, sys\n"
               f"s = socket.socket(socket.AF_UNIX, {socket.SOCK_SEQPACKET:d})\n"
               "s.connect('\\0' + sys.argv[1])\n"
               "print(s.recv(1))")
    answer = subprocess.check_output([sys.executable, "-c", program, socket_name(alice)],
                                     user=1002, cwd="/", text=True, timeout=30)
    assert answer == "b''\n"


@pytest.mark.parametrize("single_copy", [1, 0])
def test_messages_flow_while_either_side_computes(node, single_copy):
    sender, receiver = (Peer(node, "n0", FI_XRCM_SHM_SINGLE_COPY=single_copy) for _ in range(2))
    # The receiver makes no call, for the first send or when its ring is full.
    for size in (8, EAGER):
        sender.post("send", [receiver], size, 500)
        assert sender.wait(receiver) == tally(500)
        receiver.post("recv", [sender], size, 500)
        assert receiver.wait(sender) == tally(500)
    sender.post("send", [receiver], 2 << 20)
    receiver.post("recv", [sender], 2 << 20)
    assert receiver.wait(sender) == tally(1)
    assert sender.wait(receiver) == tally(1)


def test_stopped_ranks_delay_only_what_is_for_them(node):
    sender, running, *sleepers = (Peer(node, "n0") for _ in range(5))
    transfer(sender, sleepers[:2])
    sender.know(*sleepers)
    with stopped(sleepers[0].process.pid), stopped(sleepers[1].process.pid), \
            stopped(sleepers[2].process.pid):
        sender.post("send", sleepers, EAGER, 100)
        transfer(sender, [running], EAGER, 200)
    receive(sender, sleepers, EAGER, 100)
    assert_device_is_unused(node)


@pytest.mark.asan
def test_a_killed_rank_fails_only_its_own_messages_and_leaves_nothing(node):
    survivor, victim, other = (Peer(node, "n0") for _ in range(3))
    exchange(survivor, victim)
    victims = segments(victim) - segments(other)
    victim.post("send", [survivor], RENDEZVOUS)
    survivor.post("send", [victim], RENDEZVOUS)
    victim.process.kill()
    assert survivor.wait(victim) == tally(failed=1)
    survivor.post("recv", [victim], RENDEZVOUS)
    assert survivor.wait(victim) == tally(failed=1)
    node.wait_until(lambda: len(segments(survivor) & victims) == 1, "its memory to be unmapped")
    exchange(survivor, other)
    assert_device_is_unused(node)


def test_a_message_that_its_sender_gave_up_by_closing_is_not_read(node):
    sender, receiver = Peer(node, "n0"), Peer(node, "n0")
    exchange(sender, receiver)
    sender.post("send", [receiver], RENDEZVOUS)
    assert sender.ask("close") == "ok"
    receiver.post("recv", [sender], RENDEZVOUS)
    assert receiver.wait(sender) == tally(failed=1)


def test_idle_ranks_wake_no_thread(node):
    first, second = Peer(node, "n0"), Peer(node, "n0")
    exchange(first, second)

    def both_sleep():
        before = wake_ups(first), wake_ups(second)
        time.sleep(0.3)
        return (wake_ups(first), wake_ups(second)) == before
    node.wait_until(both_sleep, "the progress threads to fall asleep")
