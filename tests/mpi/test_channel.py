"""The provider's channels over the real library: outages, stopped ranks, and peers that leave."""

import contextlib
import pathlib
import re
import time

import pytest
from harness import SHORT_TIMEOUT_MS, stopped
from test_provider import EAGER, RENDEZVOUS, Peer, receive, tally, transfer

# A silent fabric then fails a request within 0.1 s.
QUICK_RETRIES = "[timers]\nack_timeout = 11"


def wake_ups(peer):
    """How often its progress thread has gone to sleep."""
    for task in pathlib.Path(f"/proc/{peer.process.pid}/task").iterdir():
        if (task / "comm").read_text() == "xrcm-fi\n":
            return int(re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)",
                                 (task / "status").read_text())[1])
    raise AssertionError("there is no progress thread")


def test_a_first_connect_survives_an_address_change(start_cluster):
    cluster = start_cluster(2)
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    with stopped(cluster.daemon_pid("n1")):
        sender.post("send", [receiver])
        cluster.wait_until(
            lambda: "pending-connect" in cluster.run("n0", "xrcctl", "domain", "why").stdout,
            "the connect")
        cluster.fault("change-address", "n0")
        cluster.wait_until(lambda: "changed its address" in cluster.log("n0"), "the change")
    receive(sender, [receiver], 8, 1)


def test_a_first_connect_waits_for_room_on_the_other_node(start_cluster):
    cluster = start_cluster(2, config="[limits]\nqps_per_domain = 1")
    first, second, receiver = Peer(cluster, "n0"), Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(first, [receiver])
    second.post("send", [receiver])
    cluster.wait_until(lambda: "qps_per_domain" in cluster.log("n0") + cluster.log("n1"),
                       "the refusal")
    first.process.kill()
    receive(second, [receiver], 8, 1)


def test_a_lost_packet_is_sent_again_while_its_sender_computes(start_cluster):
    cluster = start_cluster(2, config=QUICK_RETRIES)
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(sender, [receiver])
    cluster.fault("fabric-cut", "n1")
    sender.post("inject", [receiver])
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_repairs_total"] >= 1, "a repair")
    cluster.fault("fabric-heal", "n1")
    receiver.post("recv", [sender])
    assert receiver.wait(sender) == tally(1)


def test_the_library_is_served_while_the_rank_computes(cluster):
    """An address change leaves nothing in the CQ of a rank that has nothing in flight."""
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(sender, [receiver])

    def sleeps():
        before = wake_ups(sender)
        time.sleep(0.3)
        return wake_ups(sender) == before
    cluster.wait_until(sleeps, "the progress thread to fall asleep")
    cluster.fault("change-address", "n1")
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_repairs_total"] >= 1, "a repair")


@pytest.mark.asan
@pytest.mark.in_flight
def test_stopped_ranks_delay_only_what_is_sent_to_them(start_cluster):
    cluster = start_cluster(2, no_memlock_limit=True)
    senders = [Peer(cluster, "n0", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS) for _ in range(2)]
    neighbour = Peer(cluster, "n1")
    sleepers = [Peer(cluster, "n1", FI_XRCM_RX_BUFFERS=16) for _ in range(2)]
    for sender in senders:
        transfer(sender, [neighbour, *sleepers])
    with contextlib.ExitStack() as stack:
        for sleeper in sleepers:
            stack.enter_context(stopped(sleeper.process.pid))
        for sender in senders:
            sender.post("send", sleepers, EAGER, 100)
        past_the_timeout = time.monotonic() + SHORT_TIMEOUT_MS / 1000 + 1
        while time.monotonic() < past_the_timeout:
            for sender in senders:
                transfer(sender, [neighbour], EAGER)
    for sender in senders:
        assert sender.wait(*sleepers) == tally(200)
        for sleeper in sleepers:
            sleeper.post("recv", [sender], EAGER, 100)
            assert sleeper.wait(sender) == tally(100)
    assert [sleeper.ask("extra") for sleeper in sleepers] == ["no", "no"]


@pytest.mark.asan
def test_an_endpoint_that_closes_while_its_daemon_is_down_takes_no_more(start_cluster):
    cluster = start_cluster(2)
    sender, closer = Peer(cluster, "n0"), Peer(cluster, "n1", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS)
    transfer(sender, [closer])
    cluster.fault("stop-daemon", "n1")
    assert closer.ask("close") == "ok"
    assert cluster.objects("n1")["srqs"] == 0
    sender.post("send", [closer])
    cluster.fault("start-daemon", "n1")
    assert sender.wait(closer) == tally(failed=1)
    assert "was closed" in sender.ask("error")


def test_a_large_send_fails_if_its_node_never_returns_but_not_if_its_rank_is_slow(start_cluster):
    cluster = start_cluster(2, config=QUICK_RETRIES)
    sender, receiver = Peer(cluster, "n0", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS), Peer(cluster, "n1")
    sender.post("send", [receiver], RENDEZVOUS)
    cluster.wait_until(lambda: receiver.ask("extra") == "yes", "the announcement")
    with stopped(receiver.process.pid):
        before = wake_ups(sender)
        time.sleep(SHORT_TIMEOUT_MS / 1000 + 0.5)
        assert wake_ups(sender) - before < 100
    receive(sender, [receiver], RENDEZVOUS, 1)

    sender.post("send", [receiver], RENDEZVOUS)
    cluster.wait_until(lambda: receiver.ask("extra") == "yes", "the announcement")
    cluster.fault("partition", "n1")
    cluster.fault("fabric-cut", "n1")
    assert sender.wait(receiver) == tally(failed=1)
    assert sender.ask("error").startswith("cannot reach xrcm://n1:")


@pytest.mark.asan
def test_a_server_hears_of_the_end_of_a_client_that_only_sent(cluster):
    server, client = Peer(cluster, "n1", FI_LOG_LEVEL="info"), Peer(cluster, "n0")
    transfer(client, [server])
    client.process.kill()
    cluster.wait_until(lambda: "has gone" in server.process.stderr, "the server to notice")
    assert cluster.objects("n1")["send_qps"] == 0


def test_a_sender_is_forgotten_on_several_rails_by_a_receiver_that_computes(start_cluster):
    cluster = start_cluster(2, rails=2)
    server, client = Peer(cluster, "n1", FI_LOG_LEVEL="info"), Peer(cluster, "n0")
    transfer(client, [server])

    def sleeps_through_a_tick():
        before = wake_ups(server)
        time.sleep(1.2)
        return wake_ups(server) == before

    cluster.wait_until(sleeps_through_a_tick, "the watch to be in place")
    client.process.kill()
    cluster.wait_until(lambda: "has gone" in server.process.stderr, "the server to notice")


def test_a_peer_that_started_without_the_only_common_rail_comes_back(start_cluster):
    cluster = start_cluster(2, rails=2)
    cluster.fault("port-down", "n1", rail=0)
    one_rail, both = Peer(cluster, "n0", XRCM_RAIL="rail0"), Peer(cluster, "n1")
    one_rail.post("send", [both])
    assert one_rail.wait(both) == tally(failed=1)
    cluster.fault("port-up", "n1", rail=0)
    transfer(both, [one_rail], RENDEZVOUS)
