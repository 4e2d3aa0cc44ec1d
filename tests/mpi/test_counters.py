"""What the daemon can tell of a provider's endpoint, without that process's help."""

import contextlib
import os
import signal

import pytest
from harness import stopped, wait_until
from harness.caller import Caller
from test_channel import QUICK_RETRIES
from test_provider import EAGER, RENDEZVOUS, Peer, receive, tally, transfer
from test_rma import RmaPeer

pytestmark = pytest.mark.usefixtures("stubs")


def list_activity(cluster, node):
    with contextlib.closing(Caller(cluster.socket(node))) as caller:
        return caller.call("ListActivity")


def counting_clients(cluster, node):
    return [client for client in list_activity(cluster, node)["clients"] if "traffic" in client]


def activity(cluster, node, peer):
    """Of the one client of that process which shares counters, or None."""
    found = [each for each in counting_clients(cluster, node) if each["pid"] == peer.process.pid]
    assert len(found) <= 1
    return found[0] if found else None


def nonzero(traffic):
    return {name: int(count) for name, count in traffic.items() if int(count)}


def oldest(cluster, node, peer):
    """As (operation, node, queue rank, bytes), or None."""
    wait = activity(cluster, node, peer).get("oldest")
    return wait and (wait["operation"], wait["node"], wait["queue_rank"], int(wait["bytes"]))


def wait_for_oldest(cluster, node, peer, operation, other_node, other, size):
    expected = (operation, other_node, activity(cluster, other_node, other)["queue_ranks"][0], size)
    wait_until(lambda: oldest(cluster, node, peer) == expected,
               lambda: f"{expected}, not {oldest(cluster, node, peer)}")


@pytest.mark.asan
def test_messages_count_by_node_and_outlast_a_restart_of_the_daemon(start_cluster):
    cluster = start_cluster(2)
    sender, near, far = Peer(cluster, "n0"), Peer(cluster, "n0"), Peer(cluster, "n1")
    for size in (8, EAGER, RENDEZVOUS):
        transfer(sender, [near, far], size, 3)
    transfer(sender, [far], 1)
    size = 3 * (8 + EAGER + RENDEZVOUS)

    with stopped(sender.process.pid, near.process.pid):
        cluster.fault("kill-daemon", "n0")
        cluster.wait_for_daemon("n0", starts=2)
        assert {peer["node"]: nonzero(peer["traffic"])
                for peer in list_activity(cluster, "n0")["peers"]} == {
            "n0": {"messages_sent": 9, "bytes_sent": size,
                   "messages_received": 9, "bytes_received": size},
            "n1": {"messages_sent": 10, "bytes_sent": size + 1}}
    assert nonzero(activity(cluster, "n1", far)["traffic"]) == {
        "messages_received": 10, "bytes_received": size + 1}

    # The rings of send QPs are estimated, and the rest is exact.
    wait_until(lambda: int(activity(cluster, "n1", far)["pinned_bytes"]) == pytest.approx(
        cluster.status("n1")["pinned_bytes"], rel=0.05), "the device's pinned bytes")


def test_the_next_process_in_a_slot_starts_from_nothing(start_cluster):
    cluster = start_cluster(1)
    receiver, first = Peer(cluster, "n0"), Peer(cluster, "n0")
    transfer(first, [receiver], 8, 5)
    first.process.kill()
    wait_until(lambda: len(counting_clients(cluster, "n0")) == 1, "the first sender's end")
    second = Peer(cluster, "n0")
    transfer(second, [receiver], 3)
    assert nonzero(activity(cluster, "n0", second)["traffic"]) == {
        "messages_sent": 1, "bytes_sent": 3}


@pytest.mark.asan
@pytest.mark.parametrize("there", ["n0", "n1"], ids=["shm", "adapter"])
def test_the_oldest_operation_shows_until_it_completes(start_cluster, there):
    cluster = start_cluster(2)
    rank, first, second = Peer(cluster, "n0"), Peer(cluster, there), Peer(cluster, there)
    assert oldest(cluster, "n0", rank) is None
    rank.post("recv", [first], 8)
    rank.begin_wait(first)
    wait_for_oldest(cluster, "n0", rank, "receive", there, first, 8)
    with stopped(rank.process.pid):
        wait_until(lambda: int(activity(cluster, "n0", rank)["oldest"]["age_ms"]) > 100, "its age")
    first.post("send", [rank], 8)
    assert rank.counts() == tally(1)
    assert oldest(cluster, "n0", rank) is None

    # The younger operation takes the place of the older, with no further call of the process.
    rank.post("recv", [first], 16)
    rank.post("send", [second], RENDEZVOUS)
    rank.begin_wait(first)
    wait_for_oldest(cluster, "n0", rank, "receive", there, first, 16)
    first.post("send", [rank], 16)
    assert rank.counts() == tally(1)
    wait_for_oldest(cluster, "n0", rank, "send", there, second, RENDEZVOUS)
    receive(rank, [second], RENDEZVOUS, 1)
    assert oldest(cluster, "n0", rank) is None


def test_unexpected_bytes_rise_and_fall(start_cluster):
    cluster = start_cluster(1)
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n0")
    sender.post("send", [receiver], EAGER, 3)
    wait_until(lambda: receiver.ask("extra") == "yes" and
               int(activity(cluster, "n0", receiver)["unexpected_bytes"]) == 3 * EAGER, "all three")
    receive(sender, [receiver], EAGER, 3)
    assert int(activity(cluster, "n0", receiver)["unexpected_bytes"]) == 0


def test_a_lost_acknowledgement_counts_as_a_resend_and_in_the_port(start_cluster):
    cluster = start_cluster(2, config=QUICK_RETRIES)
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(sender, [receiver])
    cluster.fault("lose-ack", "n1")
    transfer(sender, [receiver])
    [peer] = list_activity(cluster, "n0")["peers"]
    assert (peer["node"], nonzero(peer["traffic"])) == (
        "n1", {"messages_sent": 2, "bytes_sent": 16, "resends": 1})
    wait_until(lambda: "local_ack_timeout_err 8" in
               cluster.run("n0", "xrcctl", "node", "check").stdout, "the port's count")


def test_one_sided_operations_count_and_wait_at_their_initiator(start_cluster):
    cluster = start_cluster(2)
    origin, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    assert origin.ask("write", target, 100_000, 1) == origin.ask("read", target, 500, 1) == "ok"
    with stopped(target.process.pid):
        origin.begin("add", target, 1)
        wait_for_oldest(cluster, "n0", origin, "atomic", "n1", target, 8)
    origin.process.readline()
    assert oldest(cluster, "n0", origin) is None
    assert nonzero(activity(cluster, "n0", origin)["traffic"]) == {
        "messages_sent": 3, "bytes_sent": 100_008, "bytes_received": 508}
    assert nonzero(activity(cluster, "n1", target)["traffic"]) == {}


@pytest.mark.asan
def test_the_counters_move_to_another_rail_when_their_own_is_lost(start_cluster):
    cluster = start_cluster(2, rails=2, config=QUICK_RETRIES)
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(sender, [receiver], 8, 2)
    assert activity(cluster, "n0", sender)["domain"]["rail"] == "rail0"
    cluster.fault("remove-device", "n0", rail=0)
    wait_until(lambda: [client["domain"]["rail"] for client in counting_clients(cluster, "n0")]
               == ["rail1"], "the move")
    transfer(sender, [receiver], 8, 1)
    assert activity(cluster, "n0", sender)["traffic"]["messages_sent"] == "3"


def test_a_rank_in_mpi_recv_names_the_stopped_rank(start_cluster, every_mpi):
    cluster = start_cluster(2)
    job = every_mpi.launch(cluster, "relay", env={"FI_XRCM_YIELD": 1})
    assert job.readline() == "ready"
    silent = counting_clients(cluster, "n1")
    assert {client["mpi_rank"] for client in silent} == {1}
    os.kill(silent[0]["pid"], signal.SIGSTOP)
    (cluster.scratch / "go").touch()

    def waits():
        return [(client["mpi_rank"], wait["operation"], wait["node"], wait["bytes"],
                 any(wait["queue_rank"] in other["queue_ranks"] for other in silent))
                for client in counting_clients(cluster, "n0") if (wait := client.get("oldest"))]
    wait_until(lambda: waits() == [(0, "receive", "n1", "12", True)], lambda: f"not {waits()}")
    os.kill(silent[0]["pid"], signal.SIGCONT)
    job.wait(check=True)


def test_fi_getinfo_opens_no_domain(start_cluster):
    cluster = start_cluster(1)
    assert "provider: xrcm" in cluster.run("n0", "fi_info", "-p", "xrcm").stdout
    Peer(cluster, "n0")
    assert cluster.log("n0").count("opened domain") == 1

    # A draining node serves only the domains that it has.
    cluster.run("n0", "xrcctl", "node", "drain")
    assert "provider: xrcm" in cluster.run("n0", "fi_info", "-p", "xrcm").stdout
    other = cluster.run("n0", "fi_info", "-p", "xrcm", env={"XRCM_DOMAIN": "new"}, check=False)
    assert other.returncode != 0 and "draining" in other.stderr
